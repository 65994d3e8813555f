"""SIGTERM to a job under `cuda-monitor run`, while its main thread waits in the driver."""

import signal
import time

import pytest

import cuda_monitor as cm
from tests.cli.support import write
from tests.gpu.checks import counts, run_python

PROGRAM = """
    import os, signal, sys, threading
    from tests.gpu.workloads import Gpu

    gpu = Gpu()
    gpu.launch(count=1000)
    gpu.sync()
    gpu.spin(float(sys.argv[1]))
    threading.Timer(0.1, os.kill, [os.getppid(), signal.SIGTERM]).start()
    gpu.sync()
    print("went on", flush=True)
"""


@pytest.mark.gpu(cupti12=True)
@pytest.mark.parametrize(
    ("seconds", "finished", "unfinished"),
    [(1.2, {"tiny": 1000, "spin": 1}, {}), (8, {"tiny": 1000}, {"spin": 1})],
    ids=["busy", "hung"],
)
def test_sigterm_loses_no_finished_work(tmp_path, seconds, finished, unfinished):
    script = write(tmp_path / "program.py", PROGRAM)
    folders = ["-o", tmp_path / "job", "--dump-dir", tmp_path / "dumps"]
    began = time.time_ns()
    done = run_python(
        "-m", "cuda_monitor", "run", *folders, script, seconds, status=-signal.SIGTERM
    )
    assert done.stdout == "", done.stderr
    trace, dump = cm.load(tmp_path / "job"), cm.load(tmp_path / "dumps")
    assert trace.info.finished, done.stderr
    assert counts(trace) == counts(dump) == finished, done.stderr
    assert counts(trace, "incomplete_kernels") == unfinished, done.stderr
    assert trace.health.ok == (not unfinished), trace.health
    assert began < trace.kernels.start.min() < trace.kernels.end.max() < time.time_ns()
