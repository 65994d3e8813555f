"""The scopes that work is in through its origin: those of its forward operation, or its capture."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column, group, pick, where
from cuda_monitor.analysis.origins import by_origin, origin_ids, origin_table, scope_names
from cuda_monitor.tables import Rows, Tables
from cuda_monitor.tables.memo import remembering

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class CarriedScopes(NamedTuple):
    """The rows that carry any scopes."""

    rows: Column
    groups: Column
    """For each of those rows, an index into `chains`."""
    chains: list[tuple[str, ...]]
    """Names of scopes, outermost first."""


class CarriedChains(NamedTuple):
    """What each row carries."""

    numbers: Column
    """For each row, an index into `chains`, or -1."""
    chains: list[tuple[str, ...]]


def carried_scopes(tables: Tables, rows: Rows) -> CarriedScopes:
    """Those of these rows that have `carried_chains`."""
    numbers, chains = carried_chains(tables, rows)
    carriers = np.flatnonzero(numbers >= 0)
    return CarriedScopes(carriers, numbers[carriers], chains)


@remembering()
def carried_chains(tables: Tables, rows: Rows) -> CarriedChains:
    """What these rows carry. Backward work leaves out a scope that is named as the forward pass."""
    origins = _origins_with_scopes(tables)
    if not len(origins):
        return CarriedChains(np.broadcast_to(np.int32(-1), len(rows)), [])
    kinds, firsts = group(origins["scopes_id"], origins["is_backward"])
    chains = [
        tuple(
            name
            for name in scope_names(tables.strings[scopes_id])
            if not (is_backward and is_forward_pass(name))
        )
        for scopes_id, is_backward in origins[firsts][["scopes_id", "is_backward"]].tolist()
    ]
    groups, firsts = by_origin(tables, rows)
    kind_by_id = dict(zip(origins["id"].tolist(), kinds.tolist(), strict=True))
    found = [kind_by_id.get(each, -1) for each in origin_ids(tables, rows)[firsts].tolist()]
    return CarriedChains(pick(np.array(found, np.int32), groups), chains)


def carried_names(tables: Tables) -> set[str]:
    """The name of every scope that an origin of the trace has."""
    ids = set(_origins_with_scopes(tables)["scopes_id"].tolist())
    return {name for scopes_id in ids for name in scope_names(tables.strings[scopes_id])}


def _origins_with_scopes(tables: Tables) -> Rows:
    origins = origin_table(tables, "origins")
    return where(origins, origins["scopes_id"] != 0)


@lru_cache(maxsize=4096)
def is_forward_pass(name: str) -> bool:
    """Whether a scope's name has the word forward or fwd, other than as a feed-forward layer."""
    words = ["", *(word.lower() for word in _WORD.findall(name))]
    return any(word in ("forward", "fwd") and before != "feed" for before, word in pairwise(words))


def extend_path(path: str, chain: Sequence[str]) -> str:
    """A launch's path, followed by the carried scopes less those with which both begin."""
    rest, shared = f"{path}/", 0
    while shared < len(chain) and rest.startswith(f"{chain[shared]}/"):
        rest = rest.removeprefix(f"{chain[shared]}/")
        shared += 1
    return "/".join([path, *chain[shared:]] if path else chain)
