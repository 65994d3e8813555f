"""Layouts for classic records, which bring none of their own."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

from cuda_monitor._errors import UnavailableError
from cuda_monitor._native import abi
from cuda_monitor.cupti._enums import ActivityKind
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.cupti._values import parse_layout, split_layout
from cuda_monitor.recording.selection import Selection


def classic_layout(record_size: Callable[[int], int]) -> array[int]:
    """The layout of the library whose records have these sizes.

    No two versions of a struct have the same size, so the size tells the version. A record longer
    than the newest known struct is from a newer CUPTI, which only appends members.
    """
    versions: dict[int, dict[int, Sequence[int]]] = {}
    for kind, size, fields in split_layout(abi.classic_structs()):
        versions.setdefault(kind, {})[size] = fields
    words = array("I")
    for kind in ActivityKind:
        if size := record_size(kind):
            known = versions.get(FAMILY_OF[kind].kinds[0], {}) if kind in FAMILY_OF else {}
            newest = next(reversed(known), 0)
            fields = known.get(min(size, newest) if size > max(known, default=0) else size, ())
            words.extend((kind, size, len(fields) // 4, *fields))
    return words


def fit(selection: Selection, layout: Sequence[int], release: str) -> Selection:
    """The selection less what these classic records lack. Lacking a named field is an error."""
    layouts = parse_layout(layout)
    tables = {}
    for table, choice in selection.tables.items():
        kinds = frozenset(k for k in choice.kinds if k in layouts and layouts[k].fields)
        missing = {
            name
            for kind in kinds
            for name, recipe in FAMILY_OF[kind].columns.items()
            if recipe.field not in layouts[kind].fields
        }
        lacking = [f"the kind {kind.name}" for kind in choice.required_kinds - kinds]
        lacking += [f"the {table} field {name}" for name in choice.required_columns & missing]
        if lacking:
            raise UnavailableError(
                f"The classic records of CUPTI {release} lack {' and '.join(sorted(lacking))}."
                " Leave that out, or use a newer CUPTI: `cuda-monitor doctor` says how."
            )
        if kinds:
            tables[table] = replace(choice, kinds=kinds, columns=choice.columns - missing)
    return replace(selection, tables=tables)
