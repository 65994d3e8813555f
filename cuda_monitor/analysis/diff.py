"""What changed between two traces, beyond their noise."""

from __future__ import annotations

from numbers import Real
from typing import NamedTuple

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor._support import unknown_name
from cuda_monitor.analysis.attribution import range_totals
from cuda_monitor.analysis.columns import Column, column, group, largest_first, rows_of, sums, texts
from cuda_monitor.analysis.work import executions
from cuda_monitor.tables import Rows, StringsBuilder, Tables

REGRESSIONS = ("slower", "more", "appeared")
"""The changes that cost time."""

_STANDARD_ERRORS = 4
# A few samples can agree by chance, so no launch is taken to vary by less than this.
_LEAST_RELATIVE_SPREAD, _LEAST_SPREAD_NS = 0.015, 100


class _Samples(NamedTuple):
    """Durations, each with its name and the columns that set apart unlike uses of that name."""

    name_id: Column
    duration: Column
    shape: tuple[Column, ...]


class _Estimate(NamedTuple):
    """By name: the count, the total, and the variance of the mean."""

    samples: Column
    total: Column
    variance: Column

    @property
    def mean(self) -> Column:
        return self.total / np.where(self.samples > 0, self.samples, np.nan)


def diff(before: Tables, after: Tables, by: str = "name", threshold: float = 0.05) -> Rows:
    """The names whose time or count changed by more than `threshold`, largest change first."""
    if by not in _SAMPLERS:
        raise unknown_name("grouping", by, _SAMPLERS)
    if not isinstance(threshold, Real) or not threshold >= 0:
        raise UsageError(f"threshold is a fraction, such as 0.05 for 5%, not {threshold!r}.")
    names = StringsBuilder()
    sides = [_SAMPLERS[by](tables, names) for tables in (before, after)]
    strings = names.build()
    old, new = (_estimate(samples, len(strings)) for samples in sides)

    shift = new.mean - old.mean
    noise = _STANDARD_ERRORS * np.sqrt(old.variance + new.variance)
    retimed = np.abs(shift) > np.maximum(noise, threshold * old.mean)
    recounted = np.abs(new.samples - old.samples) > threshold * old.samples
    delta = new.total - old.total
    # If the mean and the count moved in opposite ways, name the one that the total followed.
    changes = {
        "appeared": (old.samples == 0) & (new.samples > 0),
        "vanished": (old.samples > 0) & (new.samples == 0),
        "more": recounted & (new.samples > old.samples) & (delta > 0) & ~(retimed & (shift > 0)),
        "fewer": recounted & (new.samples < old.samples) & (delta < 0) & ~retimed,
        "slower": retimed & (shift > 0),
        "faster": retimed & (shift < 0),
    }
    change = np.select(list(changes.values()), list(changes), "")
    rows = rows_of(
        name=texts(strings),
        change=change.astype(object),
        before_count=old.samples,
        after_count=new.samples,
        before_ns=old.mean,
        after_ns=new.mean,
        ratio=new.mean / np.where(old.mean > 0, old.mean, np.nan),
        delta_ns=delta,
    )[change != ""]
    return largest_first(rows, np.abs(rows["delta_ns"]))


def _launches(tables: Tables, names: StringsBuilder) -> _Samples:
    rows, strings = executions(tables, ("name_id",), "A diff")
    grid = tuple(column(rows, f"grid_{axis}") for axis in "xyz")
    return _Samples(names.add_all(strings)[rows["name_id"]], rows["end"] - rows["start"], grid)


def _scope_visits(tables: Tables, names: StringsBuilder) -> _Samples:
    """The kernel time of each range."""
    visits = range_totals(tables, executions(tables, (), "A diff").rows)
    name_id = names.add_all(tables.strings)[visits["name_id"]]
    return _Samples(name_id, visits["total_ns"], (visits["count"],))


_SAMPLERS = {"name": _launches, "scope": _scope_visits}


def _estimate(samples: _Samples, count: int) -> _Estimate:
    """One name is often launched at several sizes. Only the spread within a size is noise."""
    names, duration, shape = samples
    groups, firsts = group(names, *shape)
    sizes = np.bincount(groups, minlength=len(firsts))
    expected = (sums(groups, duration, len(firsts)) / sizes)[groups]
    correction = (sizes / np.maximum(sizes - 1, 1))[groups]
    squares = correction * (duration - expected) ** 2
    squares += (_LEAST_RELATIVE_SPREAD * expected) ** 2 + _LEAST_SPREAD_NS**2
    launches = np.bincount(names, minlength=count)
    variance = np.bincount(names, squares, count) / np.maximum(launches, 1) ** 2
    return _Estimate(launches, sums(names, duration, count), variance)
