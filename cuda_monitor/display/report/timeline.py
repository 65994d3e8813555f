"""A trace as lanes of marks for the HTML report, bounded in size whatever the trace's length."""

from __future__ import annotations

from typing import Any

import numpy as np

from cuda_monitor.analysis.columns import Column, sums
from cuda_monitor.display.cells import printable, short_name
from cuda_monitor.display.lanes import Room, TimelineLane, layout
from cuda_monitor.tables import Strings, Tables

MAX_MARKS = 200_000
MAX_LANES = 120
MAX_NAMES = 2_000
_LONGEST_NAME = 600
_ROOM = Room(lanes=MAX_LANES, streams=MAX_LANES, threads=MAX_LANES, levels=8, has_calls=True)


def timeline(tables: Tables) -> dict[str, Any]:
    """The data that the page's script draws. Times are nanoseconds from the first mark."""
    lanes, strings, hidden = layout(tables, _ROOM)
    if not lanes:
        return {"lanes": []}
    origin = min(int(lane.start[0]) for lane in lanes)
    allowance = _allowance([len(lane.start) for lane in lanes])
    marks = [_marks(lane, origin, allowance) for lane in lanes]
    names, index = _names(strings, marks)
    for lane_marks in marks:
        lane_marks["name"] = index[lane_marks["name"]]
    return {
        "span": max(int(lane.end.max()) for lane in lanes) - origin,
        "names": names,
        "hiddenLanes": hidden,
        "lanes": [
            {"label": lane.label, **{key: values.tolist() for key, values in lane_marks.items()}}
            for lane, lane_marks in zip(lanes, marks, strict=True)
        ],
    }


def _allowance(sizes: list[int]) -> int:
    """The most marks that a lane may have, when small lanes leave their share to large ones."""
    left = MAX_MARKS
    for done, size in enumerate(sorted(sizes)):
        share = left // (len(sizes) - done)
        if size > share:
            return share
        left -= size
    return MAX_MARKS


def _marks(lane: TimelineLane, origin: int, allowance: int) -> dict[str, Column]:
    """One mark a row or, past the allowance, a mark for each run of short rows close together."""
    length = lane.end - lane.start
    firsts = np.arange(len(length))
    if len(length) > allowance:
        # Marks begin at the longest rows, after those, after the longest gaps, and at even steps.
        # The first three get a sixth of the allowance each.
        part = allowance // 6
        longest = np.argpartition(length, -part)[-part:]
        after_gaps = np.argpartition(lane.start[1:] - lane.end[:-1], -part)[-part:] + 1
        regular = np.linspace(0, len(length) - 1, 3 * part).astype(np.intp)
        firsts = np.unique(np.concatenate([longest, longest + 1, after_gaps, regular]))
        firsts = firsts[firsts < len(length)]
    count = np.diff(firsts, append=len(length))
    # A mark takes the name of its longest row.
    leaders = np.flatnonzero(length == np.repeat(np.maximum.reduceat(length, firsts), count))
    start = lane.start[firsts]
    extent = np.maximum.reduceat(lane.end, firsts) - start
    return {
        "step": np.diff(start, prepend=origin),
        "length": extent,
        "idle": extent - np.add.reduceat(length, firsts),
        "count": count,
        "name": lane.name_id[leaders[np.searchsorted(leaders, firsts)]],
    }


def _names(strings: Strings, marks: list[dict[str, Column]]) -> tuple[list[list[str]], Column]:
    """The short and full form of the names that cover most time, and each string's place there."""
    ids, lengths = (np.concatenate([lane[key] for lane in marks]) for key in ("name", "length"))
    weight = sums(ids, lengths + 1, len(strings))
    kept = np.argsort(-weight, kind="stable")[: min(MAX_NAMES, np.count_nonzero(weight))]
    index = np.full(len(strings), len(kept))
    index[kept] = np.arange(len(kept))
    full = [strings[name_id] for name_id in kept.tolist()] + ["(a rare name, left out)"]
    return [[short_name(name), printable(_clipped(name))] for name in full], index


def _clipped(name: str) -> str:
    """A name that is short enough for thousands of them to fit in a page."""
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…"
