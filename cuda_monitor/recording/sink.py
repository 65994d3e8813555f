"""`Sink`: a native decoder set up for one selection, and the arrays that come out of it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from cuda_monitor._native import abi
from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.decode.decoder import Decoder
from cuda_monitor._native.decode.strings import readable
from cuda_monitor.cupti import _calls
from cuda_monitor.cupti._enums import ActivityKind, ApiFieldIds, KernelFieldIds
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.recording.selection import Selection
from cuda_monitor.tables import Health, Rows, StringsBuilder, schema
from cuda_monitor.tables.container import renumber

_readable = lru_cache(maxsize=8192)(readable)


class Decoded(NamedTuple):
    """Rows in the order of their records. The `tidy` tables are valid and in time order too."""

    arrays: dict[str, Rows]
    tidy: set[str]
    health: Health


class Sink:
    """Where one monitor's records end up."""

    def __init__(self, selection: Selection, budget: Budget, *, noted_names: bool = False) -> None:
        """With `noted_names`, a kernel's name comes from its launch where that was noted."""
        self.selection = selection
        self.decoder = Decoder(budget, ActivityKind)
        self.problems = Health()
        """What went wrong outside the decoder since the last `take`."""
        self.calls_under_way: list[dict[str, int]] = []
        """At the last flush in its window, which may have delivered their work."""
        self._dtypes = {t: schema.dtype(t, c.columns) for t, c in selection.tables.items()}
        for table, dtype in self._dtypes.items():
            index = self.decoder.add_table(dtype.itemsize, _names(dtype)[:2] == ("start", "end"))
            for kind in selection.tables[table].kinds:
                self.decoder.add_kind(kind, index, list(_columns(kind, dtype, noted_names)))
                if kind in _calls.DOMAINS:
                    names = _call_names(kind, selection.all_calls)
                    self.decoder.name_calls(kind, ApiFieldIds.CBID, names, selection.all_calls)

    def note(self, problem: str) -> None:
        """Have the next batch's `health` say this."""
        self.problems += Health(notes=(problem,))

    def take(self, strings: StringsBuilder) -> Decoded:
        """Give up the rows decoded so far. Their strings go into `strings`."""
        blocks, texts, dropped, unknown = self.decoder.take()
        ids = strings.add_all(map(_readable, texts))
        arrays, tidy = {}, set()
        for (table, dtype), (memory, is_tidy, absent) in zip(
            self._dtypes.items(), blocks, strict=True
        ):
            rows = np.frombuffer(memory, dtype)
            renumber(table, rows, ids)
            if missing := {name for name in _names(dtype) if _offset(dtype, name) in absent}:
                rows = _without(table, rows, missing)
                for name in sorted(missing & self.selection.tables[table].required_columns):
                    self.note(f"this CUPTI does not have the {table} field {name}")
            arrays[table] = rows
            if is_tidy:
                tidy.add(table)
        problems, self.problems = self.problems, Health()
        return Decoded(arrays, tidy, Health(dropped, 0, unknown) + problems)


def _names(dtype: np.dtype[Any]) -> tuple[str, ...]:
    return dtype.names or ()


def _offset(dtype: np.dtype[Any], name: str) -> int:
    assert dtype.fields is not None
    return int(dtype.fields[name][1])


def _columns(
    kind: ActivityKind, dtype: np.dtype[Any], noted_names: bool
) -> Iterator[tuple[int, str, int, int | None, int, int, int]]:
    for name, recipe in FAMILY_OF[kind].columns.items():
        if name in _names(dtype):
            if recipe.read == "window_bytes":
                recipe = recipe._replace(read="pointee", skip=abi.WINDOW_BYTES_OFFSET)
            elif noted_names and (FAMILY_OF[kind].table, name) == ("kernels", "name_id"):
                recipe = recipe._replace(read="noted_name", guard=KernelFieldIds.CORRELATION_ID)
            yield (*recipe, _offset(dtype, name), dtype[name].itemsize)


@cache
def _call_names(kind: ActivityKind, all_calls: bool) -> tuple[bytes | None, ...]:
    names = _calls.names(kind)
    numbers = range(max(names) + 1)
    wanted = set(numbers) - _calls.noisy(kind) if all_calls else _calls.essential(kind)
    return tuple(names.get(n, "").encode() if n in wanted else None for n in numbers)


def _without(table: str, rows: Rows, missing: set[str]) -> Rows:
    """A column that CUPTI did not deliver is left out, since zeros would pass for values."""
    kept = np.zeros(len(rows), schema.dtype(table, set(_names(rows.dtype)) - missing))
    for name in _names(kept.dtype):
        kept[name] = rows[name]
    return kept
