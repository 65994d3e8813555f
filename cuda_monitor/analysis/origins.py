"""Where in the program each call and each piece of GPU work came from."""

from __future__ import annotations

import json
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis.columns import Column, column, group, has, pick
from cuda_monitor.analysis.work import find_calls
from cuda_monitor.tables import Rows, Strings, Tables, schema
from cuda_monitor.tables.memo import remembered


class Frame(NamedTuple):
    """One level of a Python stack."""

    file: str
    line: int
    """0 if it is not known."""
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else f"{self.file} ({self.function})"

    @property
    def in_full(self) -> str:
        """As in `main (/src/train.py:66)`, without what is not known."""
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{self.function} ({place})" if place else self.function


class Origin(NamedTuple):
    """What is known of the code that launched something. What is unknown is empty."""

    stack: tuple[Frame, ...] = ()
    """Outermost first."""
    place: Frame | None = None
    """The innermost frame of the user's own code, or else the innermost frame."""
    is_users_place: bool = False
    model: str = ""
    module: str = ""
    scopes: tuple[str, ...] = ()
    """Those of the forward operation, or of the capture into a graph."""
    operator: str = ""
    inputs: str = ""
    is_backward: bool = False
    sources: tuple[int, ...] = ()
    """The ids of the origins that were fused into this one."""


def origin_table(tables: Tables, name: str) -> Rows:
    """One of `schema.ORIGIN_TABLES`, which is empty if the trace lacks it."""
    return tables.context.get(name, np.empty(0, schema.dtype(name)))


def has_origins(tables: Tables) -> bool:
    """Whether the trace says where any of its work came from."""
    return bool(len(origin_table(tables, "origins")))


@lru_cache(maxsize=4096)
def scope_names(listed: str) -> tuple[str, ...]:
    """The names in the text of an origin's `scopes_id`."""
    return tuple(json.loads(listed or "[]"))


def origin_ids(tables: Tables, rows: Rows) -> NDArray[np.uint32]:
    """For each row, the id of its origin, or 0.

    A replayed node has that of its capture. If nobody heard the capture, it has that of the replay.
    """
    return origins_and_unheard(tables, rows)[0]


@remembered
def origins_and_unheard(tables: Tables, rows: Rows) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
    """`origin_ids`, and which rows are replayed nodes of a graph whose capture nobody heard."""
    if has(rows, "origin_id"):
        return np.array(rows["origin_id"]), np.zeros(len(rows), np.bool_)
    ids = _captured_origin_ids(tables, rows)
    is_unknown = ids == 0
    if not is_unknown.any():
        return ids, is_unknown
    if has_origins(tables):
        calls = tables.with_context("api_calls")
        called = pick(column(calls, "origin_id"), find_calls(calls, rows))
        ids = called if is_unknown.all() else np.where(is_unknown, called, ids)
    return ids, is_unknown & (column(rows, "graph_node_id", np.uint64) != 0)


@remembered
def by_origin(tables: Tables, rows: Rows) -> tuple[Column, Column]:
    """The rows grouped by `origin_ids`: each row's group, and each group's first row."""
    return group(origin_ids(tables, rows))


def _captured_origin_ids(tables: Tables, rows: Rows) -> NDArray[np.uint32]:
    """For each row, the origin that its graph node was given at its capture, or 0."""
    nodes = origin_table(tables, "graph_nodes")
    if not (len(nodes) and has(rows, "graph_node_id")):
        return np.zeros(len(rows), np.uint32)
    nodes = nodes[np.lexsort((nodes["since"], nodes["graph_node_id"]))]
    node_ids = np.ascontiguousarray(nodes["graph_node_id"])
    groups, firsts = group(rows["graph_node_id"])
    latest = np.searchsorted(node_ids, rows["graph_node_id"][firsts], "right") - 1
    is_known = node_ids[latest] == rows["graph_node_id"][firsts]
    ids: NDArray[np.uint32] = (nodes["origin_id"][latest] * is_known).take(groups)
    is_update = np.append(False, node_ids[1:] == node_ids[:-1])
    if is_update.any():
        calls = tables.with_context("api_calls")
        found = find_calls(calls, rows)
        called = np.append(column(calls, "start", np.int64), 0)[found]
        launched = np.where(found >= 0, called, column(rows, "start", np.int64))
        at, early = latest[groups], np.flatnonzero(is_known[groups])
        while len(
            early := early[is_update[at[early]] & (nodes["since"][at[early]] > launched[early])]
        ):
            at[early] -= 1
            ids[early] = nodes["origin_id"][at[early]]
    return ids


def check_rows(rows: Rows) -> None:
    """Refuse what a user passed, unless it is rows that can have origins."""
    is_array = isinstance(rows, np.ndarray) and rows.ndim == 1
    if not (is_array and (has(rows, "correlation_id") or has(rows, "origin_id"))):
        raise UsageError(
            "Pass an array of rows with a correlation_id or an origin_id, such as"
            " trace.kernels[:10], or trace.kernels[:1] for one."
        )


def stacks(tables: Tables, rows: Rows) -> list[tuple[Frame, ...]]:
    """For each row, the frames that launched it, outermost first."""
    check_rows(rows)
    origins = Origins(tables)
    return [origins[origin_id].stack for origin_id in origin_ids(tables, rows).tolist()]


@remembered
def origins_of(tables: Tables) -> Origins:
    """The same `Origins` for tables that have the same ones, as the pieces of a trace do."""
    stored = {name: origin_table(tables, name) for name in ("frames", "origins", "fused_sources")}
    last_text = max(
        int(rows[name].max(initial=0))
        for table, rows in stored.items()
        for name in schema.string_columns(table, rows.dtype.names or ())
    )
    contents = tuple((table, rows.dtype, rows.tobytes()) for table, rows in stored.items())
    return _origins_in(contents, tables.strings[: last_text + 1])


@lru_cache(maxsize=1)
def _origins_in(
    contents: tuple[tuple[str, np.dtype[np.void], bytes], ...], texts: tuple[str, ...]
) -> Origins:
    context = {table: np.frombuffer(content, dtype) for table, dtype, content in contents}
    return Origins(Tables(strings=Strings(texts), context=context))


class Origins:
    """A trace's origins by id, each put together when it is first asked for."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._found = {0: Origin()}
        self._stacks: dict[int, tuple[tuple[Frame, ...], Frame | None]] = {}

    def __getitem__(self, origin_id: int) -> Origin:
        if origin_id not in self._found:
            self._found[origin_id] = self._assemble(origin_id)
        return self._found[origin_id]

    def _assemble(self, origin_id: int) -> Origin:
        if origin_id not in self._origins:
            return Origin()
        frame_id, *text_ids, is_backward = self._origins[origin_id]
        model, module, scopes, operator, inputs = (self._tables.strings[i] for i in text_ids)
        stack, users = self._stack(frame_id)
        return Origin(
            stack=stack,
            place=users or (stack[-1] if stack else None),
            is_users_place=users is not None,
            model=model,
            module=module,
            scopes=scope_names(scopes),
            operator=operator,
            inputs=inputs,
            is_backward=bool(is_backward),
            sources=tuple(self._sources.get(origin_id, ())),
        )

    def _stack(self, innermost: int) -> tuple[tuple[Frame, ...], Frame | None]:
        """The frames that end in this one, and the innermost that is the user's."""
        if innermost not in self._stacks:
            frames, frame_id, users = self._frames, innermost, None
            stack: list[Frame] = []
            # The count ends a cycle of parents in a damaged file.
            while frame_id in frames and len(stack) < len(frames):
                frame_id, frame, is_user = frames[frame_id]
                stack.append(frame)
                if is_user and users is None:
                    users = frame
            self._stacks[innermost] = tuple(reversed(stack)), users
        return self._stacks[innermost]

    def _by_id(self, table: str, names: str) -> dict[int, tuple[int, ...]]:
        rows = origin_table(self._tables, table)
        return dict(zip(rows["id"].tolist(), rows[names.split()].tolist(), strict=True))

    @cached_property
    def _frames(self) -> dict[int, tuple[int, Frame, int]]:
        strings = self._tables.strings
        rows = self._by_id("frames", "parent_id file_id line function_id is_user")
        return {
            frame_id: (parent_id, Frame(strings[file_id], line, strings[function_id]), is_user)
            for frame_id, (parent_id, file_id, line, function_id, is_user) in rows.items()
        }

    @cached_property
    def _origins(self) -> dict[int, tuple[int, ...]]:
        names = "frame_id model_id module_id scopes_id operator_id inputs_id is_backward"
        return self._by_id("origins", names)

    @cached_property
    def _sources(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for row in origin_table(self._tables, "fused_sources").tolist():
            found.setdefault(row[0], []).append(row[1])
        return found
