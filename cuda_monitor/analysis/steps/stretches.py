"""A run cut into stretches of equally many launches, which stand in for steps in a sample."""

from __future__ import annotations

import numpy as np

from cuda_monitor.analysis.pieces import LAUNCHED_WORK, Piece, Pieces
from cuda_monitor.analysis.pieces.census import census
from cuda_monitor.analysis.steps import Steps, timed_steps
from cuda_monitor.analysis.steps.launches import Launches, Symbols, launches
from cuda_monitor.analysis.steps.log import LaunchLog
from cuda_monitor.analysis.steps.repetition import Rounds
from cuda_monitor.tables.container import distinct


def stretches(trace: Pieces, length: int) -> Steps:
    """All of a trace that has work, as steady steps of about so many launches.

    The nodes of one replay stay together, and a pause belongs to the launch that follows it.
    """
    log, (first_time, last_time) = LaunchLog(trace.cuts), census(trace).extent
    for found in trace.map(_launches, LAUNCHED_WORK):
        log.add(*found)
    log.close()
    until = distinct(log.times(np.append(np.arange(length, len(log), length), len(log)) - 1)) + 1
    stop = log.before(until)
    since = np.append(min(first_time, log[:1].time[0]), until[:-1])
    until[-1] = last_time + 1
    rows = timed_steps(log, Rounds(np.append(0, stop[:-1]), stop, stop > 0), since)
    rows["steady"] = True
    return Steps(rows, since, until)


def _launches(piece: Piece) -> tuple[Launches, Symbols]:
    return launches(piece.tables)
