"""What the events mean in jax.profiler's files. They have no categories: their track tells."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cuda_monitor.analysis import xla
from cuda_monitor.analysis.columns import Column, group, where
from cuda_monitor.analysis.work import find_calls
from cuda_monitor.formats.importers.chrome.events import ChromeEvents
from cuda_monitor.formats.importers.chrome.tokens import count, text, track_number
from cuda_monitor.formats.importers.imported import ImportedProcess, call_name, enum_codes
from cuda_monitor.formats.importers.python_stacks import ImportedStacks, PythonCall, PythonCalls
from cuda_monitor.formats.importers.spans import Instants
from cuda_monitor.tables import Device, Health, Rows, Tables, schema

_PROCESS = re.compile(r"/(?:device|host):(\w+)(?::(\d{1,9}))?")
_STREAM = re.compile(r"Stream #(\d{1,19})")
_FUNCTION = re.compile(r"\$(.+):(\d{1,9}) (.*)", re.DOTALL)
_CALL = re.compile(r"(?:cu|cuda|hip)[A-Z]\w+")
_DIRECTIONS = {"H2D": "htod", "D2H": "dtoh", "D2D": "dtod", "P2P": "ptop"}
_EVENT_LIMITS = (1_000_000, 5_000_000)
"""XLA's releases keep only so many events, the earliest, when they write JSON."""
_HOST, _NOT_WORK, _UNREAD = -1, -2, -3


def recognises(events: ChromeEvents) -> bool:
    """Whether the processes are named as XLA names them."""
    titles = events.titles("process_name")
    return bool(len(events["uncategorised"])) and any(
        _PROCESS.search(text(title["given_name"])) for title in titles
    )


def convert(events: ChromeEvents) -> Tables:
    """The trace of the file's one process."""
    return _JaxImporter(events).tables()


class _JaxImporter:
    def __init__(self, events: ChromeEvents) -> None:
        self._source = events["uncategorised"]
        self._tokens = events.tokens
        self._convert = events.tokens.convert
        self._process = ImportedProcess(events.header.info)
        self._processes = {
            track_number(title["pid"]): found
            for title in events.titles("process_name")
            if (found := _PROCESS.search(text(title["given_name"])))
        }
        self._threads = {
            (track_number(title["pid"]), track_number(title["tid"])): text(title["given_name"])
            for title in events.titles("thread_name")
        }

    def tables(self) -> Tables:
        source, process = self._source, self._process
        devices = self._convert(self._device, source["pid"], source["tid"], dtype=np.int64)
        work, host = where(source, devices >= 0), where(source, devices == _HOST)
        self._add_work(work, devices[devices >= 0])
        is_call = host["correlation_id"] != 0
        is_python = self._convert(lambda name: text(name).startswith("$"), host["name"], dtype=bool)
        self._add_calls(where(host, is_call), work)
        # XLA's own spans name their source file, or have no name. The rest are annotations.
        is_named = self._convert(lambda name: text(name) != "<UNKNOWN>", host["name"], dtype=bool)
        self._add_ranges(where(host, ~is_call & ~is_python & is_named & (host["xla_source"] == 0)))
        self._add_origins(work, where(host, is_python))
        unread = self._convert(self._device_name, source["pid"][devices == _UNREAD], dtype=object)
        process.note_unread(Counter(unread.tolist()))
        if len(source) in _EVENT_LIMITS:
            note = (
                f"jax.profiler wrote only its first {len(source):,} events. Record less, or raise"
                " TF_PROFILER_TRACE_VIEWER_MAX_EVENTS."
            )
            process.health += Health(notes=(note,))
        hosts = {pid for pid, found in self._processes.items() if found[1] == "CPU"}
        process.info = replace(
            process.info,
            devices=tuple(Device(device) for device in sorted(set(devices[devices >= 0].tolist()))),
            thread_names={tid: name for (pid, tid), name in self._threads.items() if pid in hosts},
        )
        return process.finish()

    def _device(self, pid: Any, tid: Any) -> int:
        """The GPU whose stream this track is. A GPU's other tracks only sum its streams up."""
        found = self._processes.get(track_number(pid))
        if found is None or found[0].startswith("/host") or found[1] == "CPU":
            return _HOST
        if found[1] != "GPU":
            return _UNREAD
        return int(found[2] or 0) if self._stream(pid, tid) is not None else _NOT_WORK

    def _device_name(self, pid: Any) -> str:
        return self._processes[track_number(pid)][0]

    def _stream(self, pid: Any, tid: Any) -> int | None:
        found = _STREAM.match(self._threads.get((track_number(pid), track_number(tid)), ""))
        return int(found[1]) if found else None

    def _add(self, table: str, source: Rows) -> Rows:
        rows = self._process.add(table, len(source))
        for name in {"start", "end", "correlation_id", "graph_node_id"} & {*rows.dtype.names}:  # type: ignore[misc]
            rows[name] = source[name]
        if table in schema.HOST_TABLES:
            rows["thread_id"] = self._convert(track_number, source["tid"])
        return rows

    def _strings(self, describe: Callable[..., str], *tokens: Column) -> Column:
        add = self._process.strings.add
        return self._convert(lambda *values: add(describe(*values)), *tokens, dtype=np.uint32)

    def _add_work(self, work: Rows, devices: Column) -> None:
        kinds = _node_kinds(work)
        for kind, table in enumerate(schema.NODE_TABLES):
            if not len(source := where(work, kinds == kind)):
                continue
            rows = self._add(table, source)
            rows["device_id"] = devices[kinds == kind]
            rows["stream_id"] = self._convert(self._stream, source["pid"], source["tid"])
            rows["graph_id"] = self._convert(count, source["graph_id"])
            if table == "kernels":
                self._describe_kernels(rows, source)
            elif table == "memcpys":
                self._describe_copies(rows, source)
            else:
                rows["bytes"] = self._detail(source["memset_details"], "num_bytes", count)

    def _detail(self, tokens: Column, key: str, convert: Callable[[str], int]) -> Column:
        """One value of details such as `regs:16 grid:8192,1,1`."""

        def value(details: Any) -> int:
            found = re.search(rf"\b{key}:(\S*)", text(details))
            return convert(found[1] if found else "")

        return self._convert(value, tokens)

    def _describe_kernels(self, rows: Rows, source: Rows) -> None:
        details = source["kernel_details"]
        rows["name_id"] = self._strings(text, source["name"])
        rows["registers_per_thread"] = self._detail(details, "regs", count)
        for kind in ("static", "dynamic"):
            rows[f"{kind}_shared_memory"] = self._detail(details, f"{kind}_shared", count)
        for key in ("grid", "block"):
            for index, axis in enumerate("xyz"):
                rows[f"{key}_{axis}"] = self._detail(details, key, _size_along(index))

    def _describe_copies(self, rows: Rows, source: Rows) -> None:
        details = source["copy_details"]
        directions, memories = enum_codes("memcpys", "copy_kind"), enum_codes("memcpys", "src_kind")
        rows["bytes"] = self._detail(details, "size", count)
        rows["src_kind"] = self._detail(details, "kind_src", lambda kind: memories.get(kind, 0))
        rows["dst_kind"] = self._detail(details, "kind_dst", lambda kind: memories.get(kind, 0))
        rows["copy_kind"] = self._convert(
            lambda name: directions.get(_DIRECTIONS.get(text(name)[6:9], ""), 0), source["name"]
        )

    def _add_calls(self, source: Rows, work: Rows) -> None:
        """XLA names most calls after their work, so those get the name of the driver's function."""
        if not len(source):
            return
        rows = self._add("api_calls", source)
        rows["kind"] = enum_codes("api_calls", "kind")["driver"]
        rows["name_id"] = self._strings(_own_call_name, source["name"])
        usual = self._process.strings.add_all(["cuLaunchKernel", "cuMemcpyAsync", "cuMemsetAsync"])
        calls = find_calls(rows, work)
        unnamed = (calls >= 0) & (rows["name_id"][calls] == 0)
        rows["name_id"][calls[unnamed]] = usual[_node_kinds(work)[unnamed]]
        unnamed = rows["name_id"] == 0
        rows["name_id"][unnamed] = self._strings(text, source["name"][unnamed])

    def _add_ranges(self, source: Rows) -> None:
        if len(source):
            rows = self._add("ranges", source)
            rows["id"] = np.arange(1, len(rows) + 1)
            rows["name_id"] = self._strings(text, source["name"])

    def _add_origins(self, work: Rows, python: Rows) -> None:
        """Give a call the HLO operation of its work, and a graph's nodes their own."""
        process, calls = self._process, self._process.rows("api_calls")
        if not len(calls):
            return
        which, firsts = group(python["name"])
        called = [_python_call(text(self._tokens[name])) for name in python["name"][firsts]]
        threads = self._convert(track_number, python["tid"])
        stacks = ImportedStacks(PythonCalls(python["start"], python["end"], threads, which, called))
        call_frames = stacks.frames_at(Instants(calls["start"], calls["thread_id"]))
        # A file has only its base name here, which cannot tell the user's from a library's.
        stacks.add_frames(process, call_frames, is_user=lambda file: False)

        launches = find_calls(calls, work)
        is_node = work["graph_node_id"] != 0
        of_calls = np.zeros(len(calls), work.dtype)
        of_calls[launches[(launches >= 0) & ~is_node]] = work[(launches >= 0) & ~is_node]
        nodes = np.flatnonzero(is_node)
        nodes = nodes[group(work["graph_node_id"][nodes])[1]]
        described = np.concatenate([of_calls, work[nodes]])
        names = (described["given_name"], described["tf_op"])
        origin_ids = process.add_origins(
            frame_id=np.concatenate([call_frames, np.append(call_frames, [0])[launches[nodes]]]),
            model_id=self._strings(text, described["hlo_module"]),
            module_id=self._strings(lambda *each: xla.module_path(_name_stack(*each)), *names),
            operator_id=self._strings(text, described["hlo_op"]),
            is_backward=self._convert(lambda *each: xla.is_backward(_name_stack(*each)), *names),
        )
        process.set_call_origins(origin_ids[: len(calls)])
        if len(nodes):
            table = np.zeros(len(nodes), schema.dtype("graph_nodes"))
            table["graph_node_id"] = work["graph_node_id"][nodes]
            table["origin_id"] = origin_ids[len(calls) :]
            process.context["graph_nodes"] = table


def _node_kinds(work: Rows) -> Column:
    """For each event on a stream, the index of its table in `schema.NODE_TABLES`."""
    return np.select([work["copy_details"] != 0, work["memset_details"] != 0], [1, 2], 0)


def _size_along(axis: int) -> Callable[[str], int]:
    return lambda sizes: count(sizes.split(",")[axis]) if sizes.count(",") == 2 else 0


def _own_call_name(name: Any) -> str:
    found = _CALL.match(text(name))
    return call_name(found[0]) if found else ""


def _python_call(name: str) -> PythonCall:
    found = _FUNCTION.fullmatch(name)
    return PythonCall(found[1], int(found[2]), found[3]) if found else PythonCall(function=name)


def _name_stack(name: Any, operation: Any) -> str:
    """As in `jit(step)/transpose(jvp(Net))/Dense_0/dot_general`. A command buffer has none."""
    stack = text(name) or text(operation).rpartition(":")[0]
    return stack if "/" in stack else ""
