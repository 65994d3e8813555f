"""`cuda-monitor run`: record a program without changing its code.

In a Python process that has the package, `agent.recorder` records and saves. In any other, a
library that the driver injects writes a spool, which `spool` converts here.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import signal
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import cuda_monitor
from cuda_monitor._errors import TraceFormatError, UsageError
from cuda_monitor._support import import_optional
from cuda_monitor.cli.agent import roster
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.cli.arguments import add_kind_options, chosen_kinds, count, non_negative, positive
from cuda_monitor.cli.supervisor import Supervisor, end_like
from cuda_monitor.cli.terminal import describe, say

_USAGE = """%(prog)s [options] script.py [args ...]
       %(prog)s [options] -m module [args ...]
       %(prog)s [options] ./program [args ...]
       %(prog)s [options] -- command [args ...]"""
_OTHER_LANGUAGES = (".c", ".cc", ".cpp", ".cu", ".jl", ".rs", ".sh")
_MAX_REPORTED_BYTES = 256 << 20
"""A job whose rows would take more memory gets no report at its end. Nobody asked for one, and it
would hold up the program's exit code for more than about ten seconds."""


def _signal_number(name: str) -> int:
    try:
        return signal.Signals[f"SIG{name.upper().removeprefix('SIG')}"].value
    except KeyError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a signal, such as USR1") from None


_WATCH_OPTIONS: dict[str, tuple[Any, str, str]] = {
    "sample": (float, "SHARE", "trace GPU work for this share of the time only, such as 0.05"),
    "metrics_port": (int, "PORT", "serve Prometheus metrics; further processes count upwards"),
    "metrics_host": (str, "HOST", "the address to serve them on (default: loopback)"),
    "dump_dir": (os.path.abspath, "DIR", "turn the flight recorder on, and dump it here"),
    "keep_seconds": (positive, "S", "how much the flight recorder holds"),
    "dump_signal": (_signal_number, "NAME", "dump on this signal, such as USR1"),
    "slow_factor": (positive, "X", "dump when a scope takes this many times its usual time"),
    "max_dumps": (count, "N", "the most dumps that a process keeps"),
    "hang_timeout": (positive, "S", "report launched work that makes no progress for this long"),
}


def _option(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    add = parser.add_argument
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    add_kind_options(parser)
    add("-o", "--output", type=Path, metavar="DIR", help="the job folder (default: a new one here)")
    add("--append", action="store_true", help="add to the job folder's latest attempt")
    add("--delay", type=non_negative, default=0.0, metavar="S", help="wait this long to record")
    add("--duration", type=positive, metavar="S", help="record each process for this long")
    add(
        "--profiler-range",
        action="store_true",
        help="save only what lies between cudaProfilerStart and cudaProfilerStop",
    )
    add("--native-stacks", action="store_true", help="record the lines of compiled programs")
    add("--eager", action="store_true", help="record from each interpreter's start")
    add("--armed", action="store_true", help="record only when `cuda-monitor capture` asks")
    add("-q", "--quiet", action="store_true", help="print no report at the end")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    group = parser.add_argument_group(
        "always on", "With any of these, the whole trace is saved only if --output is given."
    )
    for name, (kind, metavar, purpose) in _WATCH_OPTIONS.items():
        group.add_argument(_option(name), type=kind, metavar=metavar, help=purpose)


def execute(args: argparse.Namespace) -> int:
    command = _command(args.program, args.module)
    if args.profiler_range and args.preset == "gpu":
        raise UsageError("--profiler-range needs the calls that --preset gpu leaves out.")
    environment = dict(os.environ)
    with Supervisor() as supervisor, roster.create() as members:
        # This imports numpy, which starts threads. They must inherit the supervisor's signal mask.
        from cuda_monitor.cli import destination

        watch = _watch_options(args)
        folder = None
        if args.armed and not watch:
            _announce_armed(args)
        elif args.output or not watch:
            folder = destination.traces_folder(_job_folder(args, command), append=args.append)
        problem = _why_no_recording()
        if problem:
            say(f"running without recording: {problem}")
        else:
            for place in filter(None, [folder, watch.get("dump_dir")]):
                destination.try_saving(Path(place))
        settings = Settings(
            kinds=chosen_kinds(args, is_always_on=bool(watch)),
            folder=None if folder is None else str(folder.absolute()),
            not_before=time.time() + args.delay if args.delay else 0.0,
            duration=args.duration,
            profiler_range=args.profiler_range,
            eager=args.eager,
            armed=args.armed,
            watch=watch,
            known_problem=problem,
            roster=members,
        )
        from cuda_monitor.cli.spool import Converter
        from cuda_monitor.cli.spool.journal import JournalConverter

        journals = nullcontext() if folder is None else JournalConverter(settings)
        with Converter(settings, native_stacks=args.native_stacks) as converter, journals:
            environment |= settings.environment() | converter.environment
            status = supervisor.run(command, environment)
            supervisor.wait_for_saving(lambda: roster.has_members(members) or converter.is_busy)
        problem = problem or roster.first_problem(members)
    if folder is not None:
        try:
            _conclude(folder, args, problem)
        except (Exception, KeyboardInterrupt) as error:
            # A report that fails must not change the program's exit code.
            say(f"no report: {describe(error)}")
    return end_like(status)


def _announce_armed(args: argparse.Namespace) -> None:
    chosen = args.preset != "default" or args.operators is not None or args.tensors
    chosen |= args.profiler_range
    if chosen or args.output or args.append or args.delay or args.duration:
        raise UsageError(
            "--armed records nothing by itself. Tell `cuda-monitor capture` what to record, for"
            " how long and where to."
        )
    say(f"armed. To record the job: cuda-monitor capture {os.getpid()}")


def _command(words: list[str], module: bool) -> list[str]:
    launcher = words[:1] == ["--"]
    words = words[1:] if launcher else words
    if not words:
        raise UsageError("Name what to run: script.py, -m module, ./program or -- command.")
    first = words[0]
    if module:
        return [sys.executable, "-m", *words]
    if launcher and shutil.which(first):
        return words
    if _is_program(first):
        if not os.access(first, os.X_OK):
            raise UsageError(f"{first} is not executable. Run `chmod +x {shlex.quote(first)}`.")
        return [first if os.sep in first else os.path.join(os.curdir, first), *words[1:]]
    if first.endswith(_OTHER_LANGUAGES):
        raise UsageError(
            f"{first} is not Python. Compile it, or name its interpreter, as in `run -- sh job.sh`."
        )
    if first == "-" or (os.path.exists(first) and (first.endswith(".py") or not launcher)):
        return [sys.executable, *words]
    if shutil.which(first):
        raise UsageError(f"{first} is a command, not a script here. Put -- before it.")
    raise UsageError(f"There is no {'command' if launcher else 'script'} named {first}.")


def _is_program(path: str) -> bool:
    """Whether this is a compiled program, or a script for something other than Python."""
    if path.endswith(".py") or not os.path.isfile(path):  # A pipe must not be read here.
        return False
    with open(path, "rb") as file:
        line = file.readline(256)
    return line.startswith(b"\x7fELF") or (line.startswith(b"#!") and b"python" not in line)


def _watch_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name in _WATCH_OPTIONS if (value := getattr(args, name)) is not None}
    if options:
        try:
            cuda_monitor.Watch(args.preset, **options)  # Refuses bad values before the job starts.
        except UsageError as error:
            keywords = rf"\b(?:{'|'.join(_WATCH_OPTIONS)})\b"
            raise UsageError(re.sub(keywords, lambda m: _option(m[0]), str(error))) from error
    if "metrics_port" in options:
        import_optional("prometheus_client", "prometheus-client", "--metrics-port")
    return options


def _job_folder(args: argparse.Namespace, command: list[str]) -> Path:
    """The folder that `--output` names, or a new name for one."""
    folder: Path | None = args.output
    if folder is None:
        scripts = [word for word in command if word.endswith(".py")]
        name = command[2] if args.module else Path((scripts or command)[0]).stem
        label = re.sub(r"[^\w.-]", "_", name)[:60]
        folder = Path(f"cuda-monitor-{label}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    return folder


def _why_no_recording() -> str:
    try:
        from cuda_monitor.cupti import library

        library.load()
    except Exception as error:  # Whatever keeps CUPTI from loading, the program is still run.
        return str(error)
    return ""


def _is_small(traces: set[Path]) -> bool:
    """A trace that cannot be read is for the report to name."""
    from cuda_monitor.formats.loading import loaded_bytes

    total = 0
    for trace in traces:
        with suppress(TraceFormatError):
            total += loaded_bytes(trace)
    return total <= _MAX_REPORTED_BYTES


def _conclude(folder: Path, args: argparse.Namespace, problem: str) -> None:
    traces = {path.parents[1] for path in folder.glob("*/*/part-*.parquet")}
    if not traces:
        when = " while recording was on" if args.delay or args.duration else ""
        when = " after calling cudaProfilerStart" if args.profiler_range else when
        unseen = (
            f"no process was seen to use CUDA{when}. A launcher that clears the environment or"
            " starts a container hides its children: put `run` inside it."
        )
        say(f"nothing was recorded: {problem or unseen}")
        return
    if not args.quiet and _is_small(traces):
        from cuda_monitor.cli import output
        from cuda_monitor.cli.commands import report

        print(file=sys.stderr)
        with report.build(str(folder)) as (found, _):
            pass
        output.write_table(found, sys.stderr, left_out=output.DETAILS)
    say(f"saved. For more: cuda-monitor report {shlex.quote(str(folder))}")
