"""From native rows to a batch: `SelectionDecoder` gives arrays, and `BatchBuilder` joins them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from cuda_monitor._native import abi
from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.decode.decoder import BUFFER_SLACK, Decoder
from cuda_monitor._native.decode.strings import readable
from cuda_monitor._native.host import call_log
from cuda_monitor.cupti import _calls
from cuda_monitor.cupti._enums import ActivityKind, ApiFieldIds, KernelFieldIds
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.recording.batches import carryover, spill
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.tables import Health, Rows, Tables, schema
from cuda_monitor.tables.container import in_time_order, not_in, renumber, with_columns

if TYPE_CHECKING:
    from array import array

    from cuda_monitor.recording.instruments import Instrument
    from cuda_monitor.recording.selection import Selection

_LOGGED_CALLS = "logged_calls"
_STATIC_TABLES = ("device", "context", "stream")
_LATEST_ROWS = 1 << 19
"""So many tell who is launching. All those of a batch that has spilled may not fit in memory."""
_FORGOTTEN = "some GPU work came too long after its launch for its own batch to tell its scope"

_readable = lru_cache(maxsize=8192)(readable)


class SelectionDecoder:
    """A native decoder that is set up for one selection, and the arrays that come out of it.

    The call log has tables of its own. Its calls are published as `api_calls`, beside any of
    CUPTI's own API records, and its other tables are for the instruments.
    """

    def __init__(self, selection: Selection, budget: Budget, *, noted_names: bool = False) -> None:
        """With `noted_names`, a kernel's name comes from its launch where that was noted."""
        self.noted_names = noted_names
        self.selection = selection
        self.budget = budget
        self.native = Decoder(budget, ActivityKind)
        self.dtypes: dict[str, np.dtype[Any]] = {}
        """Those of the native tables, in their order."""
        for table, choice in selection.tables.items():
            self._add_table(table, table, choice.kinds, logged=False)
        if calls := selection.tables.get("api_calls"):
            self._add_table(_LOGGED_CALLS, "api_calls", calls.kinds, logged=True)
        for table, (kind, columns) in call_log.TABLES.items():
            if table in schema.NAMES and table not in selection.instruments:
                continue
            dtype = self.dtypes[table] = np.dtype(list(columns), align=True)
            recipes = [
                (field, "copy", 0, None, 0, _offset(dtype, name), dtype[name].itemsize)
                for field, (name, _) in enumerate(columns)
            ]
            self.native.add_kind(kind, self.native.add_table(dtype.itemsize, False), recipes, True)

    def _add_table(
        self, name: str, table: str, kinds: frozenset[ActivityKind], *, logged: bool
    ) -> None:
        dtype = self.dtypes[name] = self.selection.dtypes[table]
        index = self.native.add_table(dtype.itemsize, _names(dtype)[:2] == ("start", "end"))
        for kind in kinds:
            columns = list(_columns(kind, dtype, self.noted_names))
            if logged and "origin_id" in _names(dtype):
                origin = call_log.ORIGIN_FIELD, "copy", 0, None, 0, _offset(dtype, "origin_id"), 4
                columns.append(origin)
            self.native.add_kind(kind, index, columns, logged)
            if kind in _calls.DOMAINS:
                all_calls = self.selection.all_calls
                names = _call_names(kind, all_calls)
                self.native.name_calls(kind, ApiFieldIds.CBID, names, all_calls, logged)

    def take_calls_from(self, *, call_log: bool) -> None:
        """Say whether API calls come from the call log, or else from CUPTI's own records."""
        for kind in _calls.DOMAINS:
            self.native.mute(kind, not call_log, True)
            self.native.mute(kind, call_log, False)

    def replay(
        self, records: bytes, layout: array[int], pointers: dict[int, bytes] | None = None
    ) -> None:
        """Decode a copy of some records. `pointers` has the strings, if their memory is gone."""
        self.native.replay(records + bytes(BUFFER_SLACK), layout, pointers)

    @property
    def published_tables(self) -> list[str]:
        """The name under which each native table's rows are known."""
        return ["api_calls" if name == _LOGGED_CALLS else name for name in self.dtypes]

    def take(self, now: int = 0) -> Draft:
        """Give up the rows decoded so far, each table in time order, as a batch that ends `now`."""
        blocks, texts, dropped, unknown = self.native.take(now)
        arrays = [
            (spill.as_rows(memory, dtype), is_tidy, absent)
            for dtype, (memory, is_tidy, absent) in zip(self.dtypes.values(), blocks, strict=True)
        ]
        return replace(self.draft(arrays, texts, Health(dropped, 0, unknown)), now=now)

    def draft(
        self, blocks: Sequence[tuple[Rows, bool, set[int]]], texts: list[bytes], health: Health
    ) -> Draft:
        """A draft of what the native decoder has given up. It takes over the rows."""
        draft = Draft(health=health)
        ids = draft.strings.add_all(map(_readable, texts))
        for table, dtype, (rows, is_tidy, absent) in zip(
            self.published_tables, self.dtypes.values(), blocks, strict=True
        ):
            if table in call_log.TABLES:
                draft.logged[table] = rows
                continue
            for chunk in spill.chunks(rows):
                renumber(table, chunk, ids)
            if missing := {column for column in _names(dtype) if _offset(dtype, column) in absent}:
                # A column that CUPTI did not deliver is left out: zeros would pass for values.
                rows = with_columns(table, rows, set(_names(dtype)) - missing)
                for column in sorted(missing & self.selection.tables[table].required_columns):
                    draft.note(f"this CUPTI does not have the {table} field {column}")
            draft.add(table, rows, is_tidy=is_tidy)
        return draft


class BatchBuilder:
    """Cuts one recording into batches, each of which can be attributed to scopes by itself."""

    def __init__(
        self, instruments: Sequence[Instrument], began: int = 0, max_memory: int = 0
    ) -> None:
        """Without `max_memory`, no rows are kept as context, so batches must be read together."""
        self._instruments = instruments
        self._began = began
        self._history = carryover.History(max_memory // 16)
        self._latest_correlation = 0
        self._launchers: dict[str, Rows] = {}

    def note_held(self, serials: Sequence[int]) -> None:
        """Call before a batch's flush, with the buffers that CUPTI holds."""
        self._history.note_held(serials)

    def build(
        self, draft: Draft, calls_under_way: list[dict[str, int]], buffers: range, held: list[int]
    ) -> Tables:
        """Finish a batch.

        `buffers` are the serials of those that may hold the work which its calls launched, and
        `held` the serials of those that CUPTI has yet to return.
        """
        self._widen_correlation_ids(draft.arrays, are_whole=draft.has_v2_records)
        for table in _STATIC_TABLES:
            if len(draft.arrays.get(table, ())):  # Each monitor that starts has these listed again.
                draft.arrays[table] = np.unique(draft.arrays[table])
        draft.is_more_coming = bool(held) and not draft.is_last
        for instrument in self._instruments:
            instrument.take(draft)
        earlier = self._history.context(draft.arrays, draft.strings, self._widen)
        under_way = [call for call in calls_under_way if call["start"] >= self._began]
        if under_way and "api_calls" in draft.arrays:
            earlier["api_calls"].append(self._open_launches(under_way, draft))
        parts = {table: rows + draft.still_open.get(table, []) for table, rows in earlier.items()}
        for table, rows in carryover.merge(parts).items():
            unique = rows if table == "api_calls" else not_in(rows, draft.arrays.get(table))
            draft.context[table] = in_time_order(unique)
        for instrument in self._instruments:
            instrument.explain(draft)
        batch = draft.tables()
        if draft.is_last:
            self._history.clear()
        elif not self._history.add(batch, carryover.merge(draft.still_open), buffers, held):
            batch = replace(batch, health=batch.health + Health(notes=(_FORGOTTEN,)))
        return batch

    def with_launchers(self, batch: Tables, *, is_last: bool) -> Tables:
        """Tell a batch which threads launched work before it, for those that wait on a worker."""
        batch = replace(batch, context={**batch.context, **self._launchers})
        if not is_last:
            from cuda_monitor.analysis.workers import carry_over

            latest = {table: rows[-_LATEST_ROWS:] for table, rows in batch.arrays.items()}
            self._launchers = carry_over(replace(batch, arrays=latest))
        return batch

    def _open_launches(self, under_way: list[dict[str, int]], draft: Draft) -> Rows:
        """Provisional rows for those calls whose work has arrived before they have returned."""
        calls = np.zeros(len(under_way), draft.arrays["api_calls"].dtype)
        for row, call in zip(calls, under_way, strict=True):
            name = _calls.names(call["kind"]).get(call["cbid"], "")
            values = {**call, "name_id": draft.strings.add(name)}
            for column in values.keys() & set(calls.dtype.names or ()):
                row[column] = values[column]
        self._widen(calls)
        return carryover.missing_launches(calls, draft.arrays)

    def _widen_correlation_ids(self, arrays: dict[str, Rows], *, are_whole: bool) -> None:
        """Classic records and the call log have only the low 32 bits of an id, which wrap around.

        With `are_whole`, the ids of the GPU's work came in v2 records.
        """
        tables = {
            table: rows
            for table, rows in arrays.items()
            if len(rows) and "correlation_id" in _names(rows.dtype)
        }
        for table, rows in tables.items():
            if are_whole and table != "api_calls":
                self._note_latest(rows)
            elif not self._latest_correlation:
                self._note_latest(rows[:1])
        for table, rows in tables.items():
            if not are_whole or table == "api_calls":
                self._widen(rows, has_gaps=table != "api_calls")
        for rows in tables.values():
            self._note_latest(rows)

    def _note_latest(self, rows: Rows) -> None:
        self._latest_correlation = max(self._latest_correlation, int(rows["correlation_id"][-1]))

    def _widen(self, rows: Rows, *, has_gaps: bool = False) -> None:
        """Give each row the 64-bit id with its low bits that is nearest to the latest.

        With `has_gaps`, an id of 0 means that the row has none.
        """
        near = self._latest_correlation
        if near >> 31 and "correlation_id" in _names(rows.dtype):
            for ids in (chunk["correlation_id"] for chunk in spill.chunks(rows)):
                distance = (ids.astype(np.uint32) - np.uint32(near & 0xFFFFFFFF)).view(np.int32)
                ids[:] = np.where(has_gaps & (ids == 0), 0, distance.astype(np.int64) + near)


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
