"""`cuda-monitor demo`: record a small workload, or without a GPU, decode a capture of it."""

from __future__ import annotations

import argparse
from pathlib import Path

from cuda_monitor._errors import Error, UnavailableError
from cuda_monitor.cli import demo_workload
from cuda_monitor.cupti import library
from cuda_monitor.recording.monitor import Monitor
from cuda_monitor.recording.replay import Capture
from cuda_monitor.trace import Trace

CAPTURE = Path(__file__).with_name("demo_capture.json.gz")


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo has no options."""


def execute(args: argparse.Namespace) -> int:
    """Record or replay, check the trace against the known work, and print it."""
    try:
        workload = demo_workload.Workload()
    except UnavailableError as error:
        capture = Capture.read(CAPTURE)
        print(f"No GPU can be used here. {error}")
        print(f"Decoding CUPTI buffers that the demo once produced on an {capture.device}.\n")
        trace = Trace(capture.decode())
    else:
        with Monitor() as monitor:
            workload.run()
        trace = monitor.trace
        print(f"Recorded a vector add, copies and a graph on the {trace.info.devices[0].name},")
        print(f"with CUPTI {library.load().release}. The result is correct.\n")
    launched = demo_workload.LAUNCHES + demo_workload.GRAPH_NODES * demo_workload.REPLAYS
    if len(trace.kernels) != launched:
        raise Error(
            f"{launched} kernels ran, but the trace has {len(trace.kernels)} ({trace.health})."
            " Run `cuda-monitor doctor`."
        )
    print(trace, trace.summary(), trace.copy_summary(), sep="\n\n")
    return 0
