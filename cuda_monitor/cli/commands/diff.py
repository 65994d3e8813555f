"""`cuda-monitor diff`: compare two traces, with an exit code for CI."""

from __future__ import annotations

import argparse
import sys

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis.diff import REGRESSIONS, diff
from cuda_monitor.analysis.summary import summary
from cuda_monitor.analysis.units import counted, duration
from cuda_monitor.cli import output
from cuda_monitor.cli.arguments import count, non_negative
from cuda_monitor.cli.inputs import PATH_HELP, load_one
from cuda_monitor.cli.terminal import say
from cuda_monitor.display.overview import headline
from cuda_monitor.display.report import Report
from cuda_monitor.tables import Tables

EXIT_REGRESSION = 1


def _fraction(text: str) -> float:
    value = non_negative(text.removesuffix("%"))
    if text.endswith("%"):
        return value / 100
    if value >= 1:
        raise argparse.ArgumentTypeError(f"write {text}% for a percentage, or a fraction below 1")
    return value


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit code: 0 for no regression, 1 for a regression, 2 for an error."
    add = parser.add_argument
    add("before", metavar="A", help=f"the baseline: {PATH_HELP}")
    add("after", metavar="B", help="the trace to judge")
    add(
        "--threshold",
        type=_fraction,
        default=0.05,
        metavar="X",
        help="the change to tolerate, as 5%% or 0.05 (default: 5%%)",
    )
    add("--by", choices=["name", "scope"], default="name", help="compare kernels or scopes")
    add(
        "--fail-on",
        choices=["any", "total"],
        default="any",
        help="a regression in any row (the default), or in the total kernel time",
    )
    add("--format", choices=list(output.WRITERS), default="table")
    add("--limit", type=count, metavar="N", help="the most rows to show")
    add("--rank", type=int, metavar="N", help="which rank of two jobs to compare")


def execute(args: argparse.Namespace) -> int:
    (before, old), (after, new) = (_side(path, args) for path in (args.before, args.after))
    changes = diff(before, after, by=args.by, threshold=args.threshold)
    worse = np.isin(changes["change"], REGRESSIONS)
    failed = bool(worse.any()) if args.fail_on == "any" else new > old * (1 + args.threshold)
    verdict = "Regression" if failed else "No regression"
    lines = [
        f"{verdict} at a threshold of {args.threshold * 100:g}%",
        f"Kernel time went from {duration(old)} to {duration(new)} ({new / old - 1:+.1%}),"
        f" with {counted(len(changes), 'change')}, {worse.sum():,} for the worse.",
    ]
    facts = {"regression": failed, "threshold": args.threshold, "before_ns": old, "after_ns": new}
    sections = {"changes": changes[np.argsort(~worse, kind="stable")]}
    output.WRITERS[args.format](Report(lines, sections, facts), sys.stdout, args.limit)
    return EXIT_REGRESSION if failed else 0


def _side(path: str, args: argparse.Namespace) -> tuple[Tables, int]:
    """A trace and its kernel time. One with nothing to compare must not pass as no regression."""
    tables = load_one(path, args.rank)
    total = int(summary(tables)["total_ns"].sum())
    if not total:
        raise UsageError(f"{path} has no kernels to compare: {headline(tables)}.")
    if args.by == "scope" and not len(summary(tables, "scope")):
        raise UsageError(f"{path} has no kernels inside scopes. Compare it --by name.")
    if not (tables.health.ok and tables.info.finished):
        say(f"warning: {path} has {headline(tables)}")
    return tables, total
