"""Reading the Chrome JSON that torch.profiler and our own export write."""

from __future__ import annotations

import decimal
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from cuda_monitor.formats import kineto
from cuda_monitor.formats.importers import chrome_events, json_source
from cuda_monitor.formats.importers.chrome_events import ChromeArguments, ChromeEvent, ChromeHeader
from cuda_monitor.formats.text import decode
from cuda_monitor.tables import Info, Rows, StringsBuilder, Tables, schema

_TABLES = {
    **{category: table for table, category in kineto.CATEGORIES.items()},
    **{table: table for table in ("overhead", "graph_trace", "task_runs")},
    kineto.DRIVER_CALL: "api_calls",
    # Older versions of torch.profiler use these names.
    "runtime": "api_calls",
    "memcpy": "memcpys",
    "memset": "memsets",
}
_OPERATORS = ("cpu_op", "operator")
_KNOWN_CATEGORIES = (*_TABLES, *_OPERATORS, "trace", "python_function")
_COLUMNS = {
    "kernels": (*schema.usual_columns("kernels"), "context_id", "registers_per_thread"),
    "synchronization": ("start", "end", "type", "correlation_id", "context_id", "stream_id"),
    "graph_trace": ("start", "end", "device_id", "stream_id", "correlation_id", "graph_id"),
}
_TRACE_KEYS = re.compile(r'"(traceEvents|ph|deviceProperties|distributedInfo)"\s*:')
_COPY_NAME = re.compile(r"Memcpy (\w+)(?: \((.*) -> (.*)\))?")
_CALL_SUFFIX = re.compile(r"(_v\d+|_ptsz|_ptds)+$")
_NOT_A_SCOPE = re.compile(r".*::|.*Backward\d*$")
_LATEST = 2**63 - 1
_DAY = 86_400 * 10**9
_EXACT = decimal.Context(prec=40, traps=[])


def recognises(head: bytes) -> bool:
    """Whether a file that begins so is such a trace."""
    return _TRACE_KEYS.search(decode(head)) is not None


def read(path: Path) -> Tables:
    """The trace in the file."""
    return json_source.parse(path, partial(_convert, path))


def read_info(path: Path) -> Info:
    """What the file's header says."""
    return json_source.parse(path, chrome_events.parse_header).info()


def _check_events(path: Path, header: ChromeHeader, events: list[ChromeEvent]) -> None:
    if not any(event.ph for event in events):
        raise json_source.not_a_trace(path, "it has no trace events")
    categories = {category.lower() for category in {event.cat or "" for event in events}}
    if header.cuda_monitor is None and categories.isdisjoint(_KNOWN_CATEGORIES):
        raise json_source.not_a_trace(path, "its events are another tool's")


def _convert(path: Path, text: bytes) -> Tables:
    header, events = chrome_events.parse(text)
    if events is None:
        raise json_source.not_a_trace(path, 'it has no "traceEvents"')
    # An object with an empty "traceEvents" is a trace of nothing. An empty array could be anything.
    if events or text.lstrip().startswith(b"["):
        _check_events(path, header, events)
    try:
        return _Importer(header, events).tables()
    except (OverflowError, ValueError) as error:
        if isinstance(error, msgspec.DecodeError):
            raise
        raise json_source.not_a_trace(path, f"a number is out of range ({error})") from error


class _Importer:
    """Sorts events into tables."""

    def __init__(self, header: ChromeHeader, events: list[ChromeEvent]) -> None:
        self._header = header
        self._strings = StringsBuilder()
        self._thread_names: dict[int, str] = {}
        self._thread_of_lane: dict[int, int] = {}
        self._workers: set[int] = set()
        self._events: dict[str, list[ChromeEvent]] = defaultdict(list)
        by_category: dict[str, list[ChromeEvent]] = defaultdict(list)
        for event in events:
            if event.ph == "X":
                by_category[event.cat or ""].append(event)
            elif event.ph == "M" and event.name == "thread_name":
                self._name_thread(event)
        for category, group in by_category.items():
            category = category.lower()
            if category in _TABLES:
                self._events[_TABLES[category]] += group
            elif category in _OPERATORS:
                self._sort_operators(group, old=category == "operator")

    def tables(self) -> Tables:
        arrays = {table: self._rows(table, group) for table, group in self._events.items() if group}
        (base,) = _nanoseconds([self._header.base_time], missing=0, digits=0).tolist()
        _place_in_time(arrays.values(), base)
        tables = Tables.build(arrays, self._strings.build(), self._header.health())
        return replace(tables, info=self._info(tables))

    def _name_thread(self, event: ChromeEvent) -> None:
        (arguments,) = chrome_events.arguments([event], free_form=True)
        name = str(arguments.name or "")
        if arguments.thread_id is not None:
            self._thread_of_lane[_number(event.tid)] = arguments.thread_id
        elif not name.startswith(("stream ", "Device ")):
            thread = _number(event.tid)
            given = re.fullmatch(r"thread -?\d+(?: \((.*)\))?", name, re.DOTALL)
            name = given[1] if given else name
            is_worker = "autograd" in (name or "")
            if is_worker:
                self._workers.add(thread)
            # torch.profiler can name a thread twice. The second name is only that of its process.
            if name and (is_worker or thread not in self._thread_names):
                self._thread_names[thread] = name

    def _sort_operators(self, events: list[ChromeEvent], *, old: bool) -> None:
        """Find autograd's threads, and the scopes that older versions list among the operators."""
        for event in events:
            name = str(event.name)
            if name.startswith(("autograd::engine", "torch::autograd::")):
                if _number(event.tid) != _number(event.pid):
                    self._workers.add(_number(event.tid))
            elif name.startswith("ProfilerStep#") or (old and not _NOT_A_SCOPE.match(name)):
                self._events["ranges"].append(event)

    def _rows(self, table: str, events: list[ChromeEvent]) -> Rows:
        rows = np.zeros(len(events), schema.dtype(table, _COLUMNS.get(table)))
        names = rows.dtype.names or ()
        rows["start"] = _nanoseconds(map(attrgetter("ts"), events), missing=-_LATEST)
        rows["end"] = _nanoseconds(map(attrgetter("dur"), events), missing=-1)
        arguments = chrome_events.arguments(events, free_form=table == "ranges")
        for name in set(names) & chrome_events.NUMBERS:
            rows[name] = _integers(map(attrgetter(name), arguments))
        if "device_id" in names:
            rows["device_id"] = _or_track(arguments, "device_id", events, "pid")
            rows["stream_id"] = _or_track(arguments, "stream_id", events, "tid")
        elif "stream_id" in names and self._header.cuda_monitor:
            rows["stream_id"] = _integers(map(attrgetter("awaited_stream"), arguments))
        if "thread_id" in names:
            rows["thread_id"] = _each(events, "tid", self._thread)
        if "name_id" in names:
            tidy = partial(_CALL_SUFFIX.sub, "") if table == "api_calls" else str
            rows["name_id"] = _each(events, "name", lambda name: self._string(tidy(str(name))))
        for column, values in self._details(table, events, arguments).items():
            rows[column] = values
        return rows

    def _details(
        self, table: str, events: list[ChromeEvent], arguments: list[ChromeArguments]
    ) -> Mapping[str, NDArray[Any]]:
        """The columns that only this table has."""

        def enum(column: str, of: Sequence[Any], key: str, label: Callable[[str], str]) -> Any:
            codes = {text: value for value, text in (schema.labels(table, column) or {}).items()}
            return _each(of, key, lambda text: codes.get(label(str(text)), 0))

        match table:
            case "kernels":
                return {**_dimensions(arguments, "grid"), **_dimensions(arguments, "block")}
            case "memcpys":
                return {
                    column: enum(column, events, "name", partial(_copy_label, group))
                    for group, column in enumerate(("copy_kind", "src_kind", "dst_kind"), 1)
                }
            case "api_calls":
                return {"kind": enum("kind", events, "cat", _call_label)}
            case "overhead":
                return {
                    "overhead_kind": enum("overhead_kind", events, "name", kineto.overhead_label)
                }
            case "synchronization":
                labels = {name: label for label, name in kineto.SYNC_NAMES.items()}
                return {"type": enum("type", events, "name", lambda name: labels.get(name, ""))}
            case "ranges":
                details = {"source": enum("source", arguments, "source", str)}
                for key in ("metadata", "domain"):
                    details[f"{key}_id"] = _each(arguments, key, self._string)
                if not self._header.cuda_monitor:
                    details["id"] = np.arange(1, len(events) + 1)
                return details
        return {}

    def _string(self, text: str | None) -> int:
        return self._strings.add(text or "")

    def _thread(self, tid: int | str | None) -> int:
        return self._thread_of_lane.get(_number(tid), _number(tid))

    def _info(self, tables: Tables) -> Info:
        info = self._header.info()
        if self._header.cuda_monitor:
            return replace(info, thread_names=self._thread_names)
        timed = [
            rows for table, rows in tables.arrays.items() if table in self._events and len(rows)
        ]
        host = self._events["api_calls"] or self._events["ranges"]
        return replace(
            info,
            pid=_number(host[0].pid) if host else None,
            start=min((int(rows["start"][0]) for rows in timed), default=None),
            end=max((int(rows["end"].max()) for rows in timed), default=None),
            thread_names=self._thread_names,
            worker_threads=frozenset(self._workers),
        )


def _nanoseconds(
    times: Iterable[Decimal | None], missing: int, digits: int = 3
) -> NDArray[np.int64]:
    """The times, in units of `10**digits` ns, converted exactly: they are too long for a float."""

    def convert(value: Decimal | None) -> int:
        if value is None or not value.is_finite():
            return missing
        if value.adjusted() > 18:
            raise OverflowError(f"the time {value:.3e}")
        return round(value.scaleb(digits, _EXACT))

    return np.fromiter(map(convert, times), np.int64)


def _place_in_time(arrays: Iterable[Rows], base: int) -> None:
    """Turn the file's times (in `start`) and durations (in `end`) into positive times.

    A record that never got its times is written with 0 for them. It keeps a start of 0, while a
    clock that merely begins at or before 0 is moved so that its first event is at 1 microsecond.
    """
    arrays = list(arrays)
    latest = max((int(rows["start"].max()) for rows in arrays), default=0)
    timed = []
    for rows in arrays:
        start, duration = rows["start"], rows["end"]
        blank = start <= 0 if latest > _DAY else (start == 0) & (duration == 0) & (base == 0)
        timed.append(~blank & (start != -_LATEST))
    starts = [rows["start"][ok] for rows, ok in zip(arrays, timed, strict=True) if ok.any()]
    earliest = min((int(start.min()) for start in starts), default=1)
    offset = base if base + earliest > 0 else 1000 - earliest
    if latest + offset > _LATEST:
        raise OverflowError("a time after the year 2262")
    for rows, ok in zip(arrays, timed, strict=True):
        rows["start"] = np.where(ok, rows["start"] + offset, 0)
        rows["end"] = np.where(ok, rows["start"] + rows["end"], 0)


def _integers(values: Iterable[int | None]) -> NDArray[np.uint64]:
    """Missing values become 0. Negative ones wrap, as they did when they were written."""
    return np.fromiter(((value or 0) & 0xFFFF_FFFF_FFFF_FFFF for value in values), np.uint64)


def _each(items: Sequence[Any], attribute: str, convert: Callable[[Any], int]) -> NDArray[Any]:
    """`convert` of each item's attribute, computed once for each distinct value."""
    return np.fromiter(map(cache(convert), map(attrgetter(attribute), items)), np.uint64)


def _or_track(
    arguments: list[ChromeArguments], key: str, events: list[ChromeEvent], track: str
) -> Any:
    """A device or stream: from the arguments, or failing that from the event's track."""
    pairs = zip(map(attrgetter(key), arguments), map(attrgetter(track), events), strict=True)
    return _integers(_number(place) if given is None else given for given, place in pairs)


def _number(track: int | str | None) -> int:
    """A process, thread or stream id. Older files have `"stream 7"`, or a negative thread."""
    if isinstance(track, str):
        digits = re.search(r"-?[0-9]{1,19}", track)
        track = int(digits[0]) if digits else zlib.crc32(track.encode())
    track = track or 0
    return track & 0xFFFF_FFFF if track < 0 else track


def _dimensions(arguments: list[ChromeArguments], key: str) -> dict[str, NDArray[Any]]:
    sizes = np.array([size or (0, 0, 0) for size in map(attrgetter(key), arguments)], np.int64)
    return {f"{key}_{axis}": sizes[:, index] for index, axis in enumerate("xyz")}


def _call_label(category: str) -> str:
    return "driver" if category.lower() == kineto.DRIVER_CALL else "runtime"


def _copy_label(group: int, name: str) -> str:
    match = _COPY_NAME.match(name)
    return kineto.label(match[group] or "") if match else ""
