"""What an origin is called by line, module, operator and shape, and which origins a name means."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis import xla
from cuda_monitor.analysis.columns import Column, column, refine, rows_of, texts
from cuda_monitor.analysis.operators import enclosing_operators, with_operator
from cuda_monitor.analysis.origins import (
    Origin,
    Origins,
    by_origin,
    check_rows,
    origin_table,
    origins_and_unheard,
    origins_of,
)
from cuda_monitor.analysis.pieces import Piece, Pieces, as_pieces
from cuda_monitor.tables import Rows, Tables
from cuda_monitor.tables.memo import remembered, remembering

NO_LINE, NO_MODULE, NO_OPERATOR = "(no Python stack)", "(no module)", "(no operator)"
UNHEARD = "(graph replay, capture not recorded)"
"""Begins the name of a replayed node whose capture nobody heard. The replay's own name follows."""


def line_name(origin: Origin) -> str:
    """As in `/src/train.py:66`, or nothing."""
    return str(origin.place or "")


def module_name(origin: Origin) -> str:
    """The innermost module's path, the class if that is the outermost module, or nothing."""
    return origin.module or origin.model


def module_chain(origin: Origin) -> list[str]:
    """The names of all the modules around an origin, outermost first."""
    parts = origin.module.split(".") if origin.module else []
    paths = [".".join(parts[: depth + 1]) for depth in range(len(parts))]
    return [origin.model, *paths] if origin.model else paths


def shape_name(origin: Origin) -> str:
    """As in `aten::mm float32[2, 3], float32[3, 4]`, or nothing."""
    return f"{origin.operator} {origin.inputs}".rstrip() if origin.operator else ""


class _Grouping(NamedTuple):
    name: Callable[[Origin], str]
    unknown: str
    columns: tuple[str, ...]
    """A trace can be grouped so if one of these columns of `origins` is set in any row."""
    lacking: str
    operators_column: str = ""
    """It can also if this column of `operators` is."""


_GROUPINGS = {
    "line": _Grouping(
        line_name,
        NO_LINE,
        ("frame_id",),
        "no Python stacks. Record it again with the 'default' preset, or give torch.profiler"
        " with_stack=True.",
    ),
    "module": _Grouping(
        module_name,
        NO_MODULE,
        ("model_id", "module_id"),
        "no work from inside a torch.nn.Module. If the program has modules, record it again with"
        " the 'default' preset, or give torch.profiler with_stack=True.",
    ),
    "operator": _Grouping(
        lambda origin: origin.operator,
        NO_OPERATOR,
        ("operator_id",),
        "no operators. Record the kinds 'default' and 'operators', or give torch.profiler"
        " ProfilerActivity.CPU.",
        "name_id",
    ),
    "shape": _Grouping(
        shape_name,
        NO_OPERATOR,
        ("inputs_id",),
        "no shapes. Record the kinds 'default' and 'operators', or give torch.profiler"
        " record_shapes=True.",
        "inputs_id",
    ),
}
ORIGIN_GROUPINGS = tuple(_GROUPINGS)


def can_group(tables: Tables, by: str) -> bool:
    """Whether the trace knows any line, module, operator or shape, as `by` says."""
    grouping, origins = _GROUPINGS[by], origin_table(tables, "origins")
    return (
        any(origins[name].any() for name in grouping.columns)
        or bool(column(tables.with_context("operators"), grouping.operators_column).any())
        or any(map(grouping.name, xla.origins(tables)))
    )


def require_grouping(trace: Tables | Pieces, by: str) -> None:
    """Raise an error that says what to record, unless `can_group` holds for any piece."""
    trace, grouping = as_pieces(trace), _GROUPINGS[by]
    needs = dict.fromkeys(["ranges", *["operators"] * bool(grouping.operators_column)])
    # Selecting reads every table, so it is spared where even the whole trace lacks the grouping.
    searched = dict.fromkeys([trace.unselected, trace])
    found = (any(each.map(partial(_can_group_piece, by), needs)) for each in searched)
    if not (can_group(trace.outline, by) or all(found)):
        raise UsageError(f"This trace has {grouping.lacking}")


def _can_group_piece(by: str, piece: Piece) -> bool:
    return can_group(piece.tables, by)


def name_of(origin: Origin, by: str, *, is_unheard: bool = False) -> str:
    """The name of the row that a summary puts this origin's work in. It is never empty."""
    name = _GROUPINGS[by].name(origin)
    return f"{UNHEARD} {name}".rstrip() if is_unheard else name or _GROUPINGS[by].unknown


class OriginGroups(NamedTuple):
    """Rows grouped by origin. Replayed nodes with an unheard capture are apart from the replay."""

    groups: Column
    """For each row, an index into the two lists."""
    origins: list[Origin]
    is_unheard: list[bool]

    @classmethod
    @remembered
    @remembering()
    def of(cls, tables: Tables, rows: Rows, *, with_operators: bool = True) -> OriginGroups:
        """Without `with_operators` this is quicker, and an origin may lack its operator."""
        ids, unheard = origins_and_unheard(tables, rows)
        has_operators = with_operators and len(tables.with_context("operators"))
        around = enclosing_operators(tables, rows) if has_operators else ()
        ranges = xla.enclosing_ranges(tables, rows)
        unheard = unheard & (ranges == 0)  # XLA makes its graphs at the line that replays them.
        groups, firsts = by_origin(tables, rows)
        if others := [
            values for values in (unheard.view(np.uint8), ranges, *around) if values.any()
        ]:
            groups, firsts = refine(groups.copy(), *others)
        by_id = origins_of(tables)
        origins = [by_id[each] for each in ids[firsts].tolist()]
        if ranges.any():
            origins = list(map(xla.with_range, origins, tables.strings.take(ranges[firsts])))
        if around:
            names, inputs = (tables.strings.take(values[firsts]) for values in around)
            origins = list(map(with_operator, origins, names, inputs))
        return cls(groups, origins, unheard[firsts].tolist())

    def names(self, by: str) -> list[str]:
        """The `name_of` each group."""
        pairs = zip(self.origins, self.is_unheard, strict=True)
        return [name_of(origin, by, is_unheard=is_unheard) for origin, is_unheard in pairs]

    @property
    def is_backward(self) -> Column:
        """For each group, whether its work belongs to a backward pass."""
        return np.array([origin.is_backward for origin in self.origins], bool)


def selectable_names(origin: Origin, by: str, *, is_unheard: bool = False) -> set[str]:
    """The names that select an origin's work. A path to a file can be cut at any slash."""
    names = {name_of(origin, by, is_unheard=is_unheard)}
    if is_unheard:
        names.add(UNHEARD)
    if by == "line" and origin.place:
        parts = line_name(origin).split("/")
        names.update("/".join(parts[first:]) for first in range(len(parts)))
    elif by == "module":
        chain = module_chain(origin)
        names.update(chain, (f"{origin.model}.{path}" for path in chain[1:] if origin.model))
    return names


class FusedSource(NamedTuple):
    """One of the operations that a compiler made into a single kernel."""

    line: str
    module: str
    operator: str


def describe_origins(tables: Tables, rows: Rows) -> Rows:
    """For each row, where it came from, as text."""
    check_rows(rows)
    found, by_id = OriginGroups.of(tables, rows), Origins(tables)
    sources = np.empty(len(found.origins), object)
    for index, origin in enumerate(found.origins):
        fused = (by_id[source] for source in origin.sources)
        sources[index] = tuple(FusedSource(line_name(o), module_name(o), o.operator) for o in fused)
    distinct = rows_of(
        line=texts(map(line_name, found.origins)),
        model=texts(origin.model for origin in found.origins),
        module=texts(map(module_name, found.origins)),
        operator=texts(origin.operator for origin in found.origins),
        inputs=texts(origin.inputs for origin in found.origins),
        backward=found.is_backward,
        capture_missing=np.array(found.is_unheard, bool),
        sources=sources,
    )
    return distinct[found.groups]
