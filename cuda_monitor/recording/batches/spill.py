"""Rows that outgrew the memory bound: mapping them back from the disk.

The native blocks write themselves out: see `_native/buffers/memory.pyx`. Their files have no name,
and go when the last array that views them does.
"""

from __future__ import annotations

import logging
import mmap
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from cuda_monitor._native.buffers.memory import BlockOwner
from cuda_monitor.tables import Rows
from cuda_monitor.tables.container import in_time_order, join, take

_CHUNK_BYTES = 8 << 20
_log = logging.getLogger(__name__)


def as_rows(memory: memoryview, dtype: np.dtype[Any]) -> Rows:
    """A block's rows, uncopied. If it has spilled, they are all mapped from its file."""
    spill_file = cast(BlockOwner, memory.obj).spill_file
    if spill_file is None:
        return np.frombuffer(memory, dtype)
    descriptor, size = spill_file
    try:
        with open(descriptor, "r+b", closefd=False) as file:
            file.seek(size)
            file.write(memory)
    except OSError as error:
        _log.debug("The last rows do not fit on the disk, so all come into memory: %s", error)
        earlier = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        return np.concatenate([earlier, np.frombuffer(memory, np.uint8)]).view(dtype)
    return np.frombuffer(mmap.mmap(descriptor, size + len(memory)), dtype)


def is_mapped(rows: Rows) -> bool:
    """Whether these rows lie in a spill file."""
    return _mapping(rows) is not None


def chunks(rows: Rows) -> Iterator[Rows]:
    """The rows, a slice at a time. Those in a file do not stay in memory afterwards."""
    mapping = _mapping(rows)
    step = max(_CHUNK_BYTES // rows.itemsize if mapping else len(rows), 1)
    for first in range(0, len(rows), step):
        yield rows[first : first + step]
        _forget_pages(rows)


def tidy_in_place(table: str, rows: Rows) -> tuple[Rows, Rows]:
    """Sort timed rows in little memory. Returns them, and a copy of those without valid times.

    Records come almost in order, so each chunk has to be merged with few of the rows before it.
    """
    done, invalid = 0, [rows[:0]]
    for chunk in chunks(rows):
        is_valid = (chunk["start"] > 0) & (chunk["end"] >= chunk["start"])
        invalid.append(take(chunk, np.flatnonzero(~is_valid)))
        valid = in_time_order(take(chunk, np.flatnonzero(is_valid)))
        _merge(table, rows, done, valid)
        done += len(valid)
    return rows[:done], join(table, invalid)


def _merge(table: str, rows: Rows, count: int, new: Rows) -> None:
    """Merge `new` into the first `count` rows, from the back. Both are in order."""
    while len(new) and count and rows["start"][count - 1] > new["start"][0]:
        first = max(count - _CHUNK_BYTES // rows.itemsize, 0)
        both = in_time_order(join(table, [rows[first:count], new]))
        # No earlier row can come after the last of these, so they have found their place.
        rows[first + len(new) : count + len(new)] = both[len(new) :]
        count, new = first, both[: len(new)]
        _forget_pages(rows)
    rows[count : count + len(new)] = new


def _mapping(rows: Rows) -> mmap.mmap | None:
    base: Any = rows
    while isinstance(base, np.ndarray):
        base = base.base
    owner = getattr(base, "obj", base)
    return owner if isinstance(owner, mmap.mmap) else None


def _forget_pages(rows: Rows) -> None:
    """The mapping is shared with the file, so this loses nothing."""
    if mapping := _mapping(rows):
        mapping.madvise(mmap.MADV_DONTNEED)
