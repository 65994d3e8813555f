"""What tracing costs: cuda_monitor beside no tracing, a bare C sink, torch.profiler and Proton.

Each configuration has a fresh process. They take short turns on the GPU and on one core, in
shuffled rounds, so that the machine's drift falls on all alike. Processes differ a little by
themselves, so tiny kernels are timed in several sets of them. Two configurations run twice
("again"): what separates a pair is the error of the method.

The GPU parts need torch and about 60 GB of device memory, or less with fewer --tracers. With
--headline, a run on one kind of records takes under four minutes. The exit status is 1 if a
configuration failed; a missed target is only reported.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import platform
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from overhead_parts import floor, host, plan, processes, report
from overhead_parts.experiment import Experiment

import cuda_monitor as cm

PARTS = (*plan.SCHEDULES, "sessions", "host")
PROGRAMS = Path(__file__).resolve().parents[2] / "shared" / "workloads"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--v2", metavar="LIBCUPTI", help="a copy of 13.3 or newer; classic records use torch's own")
    add("--no-classic", action="store_true", help="run our tracers on v2 records only")
    add("--tracers", nargs="+", choices=plan.TRACERS, default=list(plan.TRACERS))
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="'host' needs no GPU")
    add("--headline", action="store_true", help="only the tracers and parts of the first table")
    add("--programs", type=Path, default=PROGRAMS, help="the folder with decode.py and llama.py")
    add("--repeats", type=int, default=1, help="how often to do it all (default: 1)")
    add("--effort", type=float, default=1.0, help="scales the number of rounds (default: 1)")
    add("--quick", dest="effort", action="store_const", const=0.05, help="same as --effort 0.05")
    add("--sink", type=Path, help="the compiled floor; it is built there if it does not exist")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--output", type=Path, help="write the JSON here too, after every stage")
    add("--show", type=Path, metavar="JSON", help="report an earlier run instead of measuring")
    arguments = parser.parse_args()
    if arguments.headline:
        arguments.tracers, arguments.parts = plan.HEADLINE_TRACERS, plan.HEADLINE_PARTS
    if arguments.no_classic and not arguments.v2:
        parser.error("--no-classic needs --v2")
    if arguments.v2 and not os.path.isfile(arguments.v2):
        parser.error(f"--v2: there is no file {arguments.v2}")
    return arguments


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def measure(arguments: argparse.Namespace, raw: dict[str, Any], scratch: Path) -> Iterator[str]:
    """Fill `raw`, yielding the name of each stage as it ends."""

    def fail(message: str) -> None:
        print(message, file=sys.stderr)
        raw["failures"].append(message)

    if "host" in arguments.parts:
        raw["host"]["scope, idle"] = host.block_costs({"empty": nullcontext, "scope": cm.scope})
        raw["host"]["import"] = host.import_costs(max(3, round(7 * arguments.effort)))
        yield "host"
    if set(arguments.parts) == {"host"}:
        return

    tracers = arguments.tracers
    sink = (arguments.sink or scratch / "sink.so").absolute()
    if not sink.exists() and (arguments.sink or has_driver()):
        try:
            floor.build(sink)
        except OSError as error:
            fail(str(error))
            tracers = [tracer for tracer in tracers if not tracer.startswith("floor")]
    if not has_driver():
        print("There is no NVIDIA driver, so the GPU parts are left out.", file=sys.stderr)
        return

    libraries = {"v2": arguments.v2 and os.path.abspath(arguments.v2), "classic": None}
    records = ["v2"] if arguments.v2 else []
    if not arguments.no_classic:
        records.append("classic")
    workloads = [name for name in plan.SCHEDULES if name in arguments.parts]
    for name in workloads[:]:
        if name.endswith(".py") and not (arguments.programs / name).exists():
            fail(f"There is no {name} in {arguments.programs}: name its folder with --programs.")
            workloads.remove(name)
    configurations = plan.configurations(tracers, records)
    process_sets = max((plan.SCHEDULES[name].process_sets for name in workloads), default=0)

    @contextmanager
    def experiment(needed: Collection[str], *, forked: bool) -> Iterator[Experiment]:
        raw["repeats"].append({})
        chosen = [each for each in configurations if each.tracer in needed]
        with processes.workers(chosen, libraries, sink, fail, forked=forked) as remotes:
            yield Experiment(remotes, raw["repeats"][-1], arguments.effort, arguments.programs)

    for _ in range(arguments.repeats):
        for index in range(process_sets):
            names = [name for name in workloads if index < plan.SCHEDULES[name].process_sets]
            needed = {tracer for name in names for tracer in plan.SCHEDULES[name].tracers}
            with experiment(needed, forked=True) as each:
                yield from each.time_workloads(names)
        for index in range(plan.SESSION_SETS * ("sessions" in arguments.parts)):
            needed = set(plan.SESSION_TRACERS).difference(plan.PEERS if index else ())
            with experiment(needed, forked=False) as each:
                yield from each.time_sessions(long_ones=not index)


def main() -> int:
    arguments = parse_arguments()
    if arguments.show:
        raw = json.loads(arguments.show.read_text())["raw"]
    else:
        setup = {"python": platform.python_version(), "cores": os.cpu_count(), "v2": arguments.v2}
        raw = {"setup": setup, "host": {}, "repeats": [], "failures": []}
        began = time.monotonic()
        with TemporaryDirectory() as scratch:
            for stage in measure(arguments, raw, Path(scratch)):
                print(f"{time.monotonic() - began:6.1f} s  {stage}", file=sys.stderr)
                if arguments.output:
                    arguments.output.write_text(json.dumps(report.as_json(raw)))
    print(json.dumps(report.as_json(raw)) if arguments.json else report.as_text(raw))
    return 1 if raw["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
