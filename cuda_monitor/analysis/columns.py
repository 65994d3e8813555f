"""Building, reading and grouping structured arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cuda_monitor.analysis import _groups
from cuda_monitor.tables import Rows, schema
from cuda_monitor.tables.container import take

Column: TypeAlias = NDArray[Any]


def rows_of(**columns: Column) -> Rows:
    """A structured array of these equally long columns."""
    length = len(next(iter(columns.values())))
    rows = np.empty(length, np.dtype([(k, v.dtype) for k, v in columns.items()], align=True))
    for name, values in columns.items():
        rows[name] = values
    return rows


def texts(values: Iterable[str]) -> NDArray[np.object_]:
    """A column of text. Fixed-width strings would all be as long as the longest kernel name."""
    return np.array(list(values), dtype=object)


def has(rows: Rows, *names: str) -> bool:
    """Whether all of these columns were recorded."""
    return set(names) <= set(rows.dtype.names or ())


def column(rows: Rows, name: str, dtype: type[np.generic] = np.uint32) -> Column:
    """A column or, if it was not recorded, read-only zeros of this type."""
    if has(rows, name):
        return np.asarray(rows[name])
    return np.broadcast_to(np.zeros(1, dtype), len(rows))


def constant(value: int, length: int) -> NDArray[np.int64]:
    """A read-only column with this value in every row, which takes no memory."""
    return np.broadcast_to(np.int64(value), length)


def where(rows: Rows, mask: Column) -> Rows:
    """The rows that a mask picks: faster than indexing, and no copy if it picks them all."""
    return rows if mask.all() else take(rows, np.flatnonzero(mask))


def pick(values: Column, indices: Column, missing: int = 0) -> Column:
    """The integer at each index, or `missing` for -1. It spares the copies that numpy would make.

    The indices are 32 bits wide.
    """
    found = np.empty(len(indices), values.dtype)
    _groups.pick(values, indices.view(np.int32), found, missing)
    return found


def run_or_where(rows: Rows, mask: Column) -> Rows:
    """Like `where`, but a view if the mask picks one run that is most of the rows."""
    count, first = np.count_nonzero(mask), int(mask.argmax()) if len(mask) else 0
    is_run = len(rows) > count > len(rows) / 2 and mask[first : first + count].all()
    return rows[first : first + count] if is_run else where(rows, mask)


def labels(table: str, rows: Rows, name: str) -> list[str]:
    """The label of each value in an enum column. Meant for a few rows."""
    known = schema.labels(table, name) or {}
    return [known.get(value, str(value)) for value in column(rows, name).tolist()]


def is_any(table: str, rows: Rows, name: str, *wanted: str) -> NDArray[np.bool_]:
    """Which rows have one of these labels in an enum column."""
    known = schema.labels(table, name) or {}
    return np.isin(column(rows, name), [code for code, label in known.items() if label in wanted])


def group(*columns: Column) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Number the distinct combinations of values: each row's group, and each group's first row."""
    return refine(np.zeros(len(columns[0]), np.int32), *columns)


def refine(
    groups: NDArray[np.int32], *columns: Column
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Like `group`, for rows that are in groups already. These are overwritten."""
    for values in columns:
        firsts = _groups.refine(groups, values)
    return groups, firsts


def distinct_values(values: Column) -> list[int]:
    """The integers that occur in a column, in the order in which they first do."""
    found: list[int] = values[_groups.first_rows(values)].tolist()
    return found


def split(*columns: Column) -> list[Column]:
    """For each distinct combination of values, the indices of its rows, ascending."""
    if len(columns[0]) and all((values == values[0]).all() for values in columns):
        return [np.arange(len(columns[0]))]
    groups, firsts = group(*columns)
    order, _ = _groups.order_by(groups, len(firsts))
    return np.split(order, np.cumsum(np.bincount(groups))[:-1]) if len(firsts) else []


def sums(groups: Column, values: Column, count: int) -> NDArray[np.int64]:
    """The exact sum of the values in each group."""
    result = np.zeros(count, np.int64)
    np.add.at(result, groups, values.astype(np.int64, copy=False))
    return result


def extents(groups: Column, start: Column, end: Column, count: int) -> tuple[Column, Column]:
    """The earliest start and the latest end in each group."""
    first, last = np.full(count, np.iinfo(np.int64).max), np.zeros(count, np.int64)
    np.minimum.at(first, groups, start)
    np.maximum.at(last, groups, end)
    return first, last


def largest_first(rows: Rows, key: Column) -> Rows:
    """The rows by descending key. Ties keep their order."""
    return rows[np.argsort(-key, kind="stable")]
