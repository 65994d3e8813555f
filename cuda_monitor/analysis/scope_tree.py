"""Scopes as a tree, with how often each ran and what one run costs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis import _durations, _stacks
from cuda_monitor.analysis.alike_launches import alike_launches
from cuda_monitor.analysis.attribution import host_spans, launch_moments, moments_at, scope_members
from cuda_monitor.analysis.carried_scopes import carried_scopes
from cuda_monitor.analysis.columns import Column, column, group, rows_of, sums, texts, where
from cuda_monitor.analysis.name_patterns import LIBRARY_RANGE, without_step_number
from cuda_monitor.analysis.pieces import LAUNCHED_WORK, Piece, Pieces, as_pieces
from cuda_monitor.analysis.pieces.census import census
from cuda_monitor.analysis.pieces.folds import TableFold, run_folds
from cuda_monitor.analysis.pieces.spool import Spool
from cuda_monitor.tables import Rows, Tables

_LIBRARY_DOMAINS = ("CCCL", "NCCL", "cuBLAS", "cuBLASLt", "cuDNN", "cuFile", "TSL")
_DEEPEST = 12
_DEEPEST_SINGLE = 3
"""Below this depth, a name that is used once holds nothing: it is a range that was left open."""

TreePath = tuple[str, ...]


def scope_tree(trace: Tables | Pieces) -> Rows:
    """A row for each path of scopes, followed by those inside it, most GPU time first.

    `host_ns` and `gpu_ns` are of one run, and `total_ns` is the GPU time of all runs. The ranges
    that CUDA's libraries put around their own calls are left out. A scope that work has only from
    its forward operation or its capture did not run at that place, so it has no `runs`.
    """
    trace = as_pieces(trace)
    fold = ScopeTreeFold(trace)
    run_folds(trace, [fold])
    return fold.result()


class _Branches(NamedTuple):
    """One piece's part of the tree."""

    paths: list[TreePath]
    amounts: Column
    """For each path, the runs, host time and GPU time of the piece's own ranges."""
    carried: dict[TreePath, int]
    borrowed: Rows
    """The spans of other ranges, each with its `node` and the `gpu_ns` of its range."""
    own_ids: Column
    end: int


class ScopeTreeFold(TableFold[_Branches]):
    """Gives `scope_tree`."""

    def __init__(self, trace: Pieces) -> None:
        super().__init__(partial(_branches, repeated_names(trace)), LAUNCHED_WORK)
        self._trace = trace
        self._amounts: dict[TreePath, Column] = defaultdict(partial(np.zeros, 4, np.int64))
        self._own: Spool[tuple[Column, int]] = Spool(on_disk=bool(trace.cuts))
        self._borrowed_ns: Counter[tuple[TreePath, int]] = Counter()
        self._borrowed_spans: dict[tuple[TreePath, int], set[tuple[int, int]]] = defaultdict(set)

    def add(self, answer: _Branches) -> None:
        for path, amounts in zip(answer.paths, answer.amounts, strict=True):
            self._amounts[path][:3] += amounts
        for path, time in answer.carried.items():
            self._amounts[path][3] += time
        self._own.append((answer.own_ids, answer.end))
        times = {}
        for node, range_id, start, end, time in answer.borrowed.tolist():
            times[answer.paths[node], range_id] = time
            self._borrowed_spans[answer.paths[node], range_id].add((start, end))
        self._borrowed_ns.update(times)

    def merged(self) -> Rows:
        amounts = self._with_borrowed()
        weights = {
            path: (int(launched + carried), int(host))
            for path, (runs, host, launched, carried) in amounts.items()
            if runs or launched + carried
        }
        ordered = tree_order(weights)
        table = np.array([amounts[path] for path in ordered], np.int64).reshape(-1, 4)
        runs, host, launched, carried = table.T
        divisor = np.where(runs > 0, runs, np.nan)
        return rows_of(
            name=texts(path[-1] for path in ordered),
            path=texts("/".join(path) for path in ordered),
            depth=np.array([len(path) - 1 for path in ordered], np.int64),
            runs=runs,
            host_ns=host / divisor,
            gpu_ns=launched / divisor,
            total_ns=launched + carried,
        )

    def _with_borrowed(self) -> dict[TreePath, Column]:
        """A range that no piece has as its own counts only if it launched some of the work."""
        ids = np.array([range_id for _, range_id in self._borrowed_ns], np.uint64)
        counted_until = {
            range_id: end for own, end in self._own for range_id in own[np.isin(own, ids)].tolist()
        }
        first, last = census(self._trace).extent
        for (path, range_id), time in self._borrowed_ns.items():
            if time or range_id in counted_until:
                spans = np.array(list(self._borrowed_spans[path, range_id]))
                spans = spans[spans[:, 0] >= counted_until.get(range_id, 0)].clip(first, last)
                self._amounts[path][:3] += range_id not in counted_until, np.diff(spans).sum(), time
        return self._amounts


def _branches(repeated: Collection[str], piece: Piece) -> _Branches:
    tables, work = piece.tables, piece.work.rows
    spans = _own_spans(tables)
    nodes, paths = _nest(tables, spans, repeated)
    groups, examples = alike_launches(tables, work)
    totals = _durations.totals(work["start"], work["end"], groups, len(examples))
    carried = _carried_time(tables, examples, totals, spans, nodes, paths)
    gpu = _gpu_time(tables, examples, totals, spans["range_id"])
    own_ids = np.array(column(tables["ranges"], "id", np.uint64))
    is_own = np.isin(spans["range_id"], own_ids)
    has_run = np.isin(spans["range_id"], tables["task_runs"]["range_id"])
    columns = {name: spans[name] for name in ("range_id", "start", "end")}
    found = rows_of(node=nodes, **columns, gpu_ns=gpu)
    borrowed = found[(nodes >= 0) & ~is_own & (has_run | (gpu > 0))]
    own = found[(nodes >= 0) & is_own]
    passes = own[group(own["node"], own["range_id"])[1]]
    amounts = [
        np.bincount(passes["node"], minlength=len(paths)),
        sums(own["node"], own["end"] - own["start"], len(paths)),
        sums(passes["node"], passes["gpu_ns"], len(paths)),
    ]
    return _Branches(paths, np.stack(amounts, axis=1), carried, borrowed, own_ids, piece.end)


def repeated_names(trace: Pieces) -> frozenset[str]:
    """The names that several pieces use, so that none takes its own use for the only one."""
    uses: Counter[str] = Counter()
    needs = {"ranges": ["name_id", "id"]}
    for names in trace.unselected.map(_range_names, needs) if trace.cuts else ():
        uses.update(names)
    return frozenset(name for name, count in uses.items() if count > 1)


def _range_names(piece: Piece) -> list[str]:
    ids = column(piece.tables["ranges"], "name_id")
    return list(piece.tables.strings.take(ids[group(ids)[1]]))


def tree_paths(
    tables: Tables, work: Rows, repeated: Collection[str]
) -> tuple[Column, list[TreePath]]:
    """For each row of work, an index into a list of the tree's paths; and that list."""
    spans, carried = _own_spans(tables), carried_scopes(tables, work)
    nodes, paths = _nest(tables, spans, repeated)
    launched, chain = _launch_nodes(tables, work, spans, nodes) + 1, np.zeros(len(work), np.int32)
    chain[carried.rows] = carried.groups + 1
    groups, firsts = group(launched, chain)
    paths, chains = [(), *paths], [(), *carried.chains]
    return groups, [_extended(paths[launched[row]], chains[chain[row]]) for row in firsts]


def tree_order(weights: Mapping[TreePath, tuple[int, ...]]) -> list[TreePath]:
    """These paths and their ancestors, each before those inside it, and heavier siblings first."""
    paths = {path[:depth] for path in weights for depth in range(1, len(path) + 1)}

    def key(path: TreePath) -> list[tuple[list[int], str]]:
        ancestors = (path[:depth] for depth in range(1, len(path) + 1))
        return [([-part for part in weights.get(own, ())], own[-1]) for own in ancestors]

    return sorted(paths, key=key)


def _own_spans(tables: Tables) -> Rows:
    """`host_spans` without the ranges of libraries."""
    spans, ranges = host_spans(tables), tables.with_context("ranges")
    by_domain = np.array([text in _LIBRARY_DOMAINS for text in tables.strings])
    by_name = np.array([LIBRARY_RANGE.match(text) is not None for text in tables.strings])
    in_domains = column(ranges, "id")[by_domain[column(ranges, "domain_id")]]
    return where(spans, ~(by_name[spans["name_id"]] | np.isin(spans["range_id"], in_domains)))


def _nest(tables: Tables, spans: Rows, repeated: Collection[str]) -> tuple[Column, list[TreePath]]:
    """For each span, the index of its path, or -1 if it lies too deep; and the paths."""
    uses = np.bincount(spans["name_id"])
    names = {n: without_step_number(tables.strings[n]) for n in np.flatnonzero(uses).tolist()}
    is_single = {
        n: uses[n] == 1 and name == tables.strings[n] and name not in repeated
        for n, name in names.items()
    }
    moments = moments_at(tables, np.ascontiguousarray(spans["start"]), spans["thread_id"])
    columns = (spans["start"], spans["end"], spans["name_id"], moments.threads, moments.hosts)
    paths: dict[TreePath, int] = {}
    stacks: dict[int, list[tuple[int, TreePath]]] = defaultdict(list)
    nodes = []
    for start, end, name_id, thread, host in zip(*(c.tolist() for c in columns), strict=True):
        outer: TreePath = ()
        for stack in (stacks[thread], stacks[host]):
            while stack and stack[-1][0] <= start:
                stack.pop()
            if stack:
                outer = stack[-1][1]
                break
        path = (*outer, names[name_id])
        is_too_deep = len(path) > _DEEPEST
        nodes.append(-1 if is_too_deep else paths.setdefault(path, len(paths)))
        if not is_too_deep and not (is_single[name_id] and len(path) > _DEEPEST_SINGLE):
            stacks[thread].append((end, path))
    return np.array(nodes, np.intp), list(paths)


def _launch_nodes(tables: Tables, work: Rows, spans: Rows, nodes: Column) -> Column:
    """For each row of work, the node of the innermost span around its launch, or -1."""
    spans, nodes = where(spans, nodes >= 0), nodes[nodes >= 0]
    moments = launch_moments(tables, work)
    own, hosts = (
        _stacks.innermost(spans, moments.times, t) for t in (moments.threads, moments.hosts)
    )
    result = np.full(len(work), -1)
    result[moments.rows] = np.append(nodes, -1)[np.where(own >= 0, own, hosts)]
    return result


def _extended(path: TreePath, carried: tuple[str, ...]) -> TreePath:
    """A launch's path, followed by the carried scopes that it lacks."""
    names = (without_step_number(name) for name in carried if not LIBRARY_RANGE.match(name))
    return (*path, *(name for name in dict.fromkeys(names) if name not in path))[:_DEEPEST]


def _carried_time(
    tables: Tables, work: Rows, totals: Column, spans: Rows, nodes: Column, paths: list[TreePath]
) -> dict[TreePath, int]:
    """The time of the scopes that work carries, each under the path that launched the work.

    Each row of the work stands for the time that it has in `totals`.
    """
    found: dict[TreePath, int] = defaultdict(int)
    carried = carried_scopes(tables, work)
    if not len(carried.rows):
        return found
    launched = _launch_nodes(tables, work, spans, nodes)[carried.rows]
    groups, firsts = group(launched + 1, carried.groups)
    times = sums(groups, totals[carried.rows], len(firsts))
    for node, chain, time in zip(launched[firsts], carried.groups[firsts], times, strict=True):
        outer = paths[node] if node >= 0 else ()
        path = _extended(outer, carried.chains[chain])
        for depth in range(len(outer), len(path)):
            found[path[: depth + 1]] += int(time)
    return found


def _gpu_time(tables: Tables, work: Rows, totals: Column, range_ids: Column) -> Column:
    """The sum of `totals` for the rows of work that each of these ranges launched."""
    members = scope_members(tables, work)
    groups, firsts = group(np.concatenate([range_ids, members.range_id]))
    times = members.slices.sums(totals[members.order])
    result: Column = sums(groups[len(range_ids) :], times, len(firsts))[groups[: len(range_ids)]]
    return result
