"""The operator around a call, from the table of the operators that each thread ran."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis import _stacks
from cuda_monitor.analysis.columns import Column, column, has, pick
from cuda_monitor.analysis.origins import Origin
from cuda_monitor.analysis.work import find_calls
from cuda_monitor.tables import Rows, Tables
from cuda_monitor.tables.container import take
from cuda_monitor.tables.memo import remembered


class EnclosingOperators(NamedTuple):
    """Rows of `operators`, and for each call or piece of work its index among them, or -1."""

    operators: Rows
    indices: Column


@remembered
def enclosing_operator_rows(tables: Tables, rows: Rows) -> EnclosingOperators:
    """The innermost operator around each call, or around the launch of each piece of GPU work."""
    operators, calls = tables.with_context("operators"), tables.with_context("api_calls")
    if not (len(operators) and has(calls, "start", "thread_id") and has(rows, "correlation_id")):
        return EnclosingOperators(operators, np.full(len(rows), -1, np.int32))
    operators, around_calls = _around_calls(operators, calls)
    return EnclosingOperators(operators, pick(around_calls, find_calls(calls, rows), -1))


@remembered
def _around_calls(operators: Rows, calls: Rows) -> EnclosingOperators:
    if not _stacks.has_outer_first(operators):
        operators = take(operators, np.lexsort((-operators["end"], operators["start"])))
    around = _stacks.innermost(operators, calls["start"], calls["thread_id"])
    return EnclosingOperators(operators, around)


def enclosing_operators(tables: Tables, rows: Rows) -> tuple[Column, Column]:
    """For each call or piece of GPU work, the innermost operator's `name_id` and `inputs_id`.

    Both are 0 if the call was in no operator.
    """
    operators, found = enclosing_operator_rows(tables, rows)
    return pick(column(operators, "name_id"), found), pick(column(operators, "inputs_id"), found)


def with_operator(origin: Origin, name: str, inputs: str) -> Origin:
    """The origin, with what it lacks taken from the operator around its call.

    An origin knows better than that operator what a compiled kernel or a replayed node computes.
    """
    if origin.operator in ("", name) and name and not origin.inputs:
        return origin._replace(operator=name, inputs=inputs)
    return origin
