from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

import cuda_monitor as cm
from cuda_monitor.analysis import _groups, attribution
from tests.analysis.strategies import holds_for, ranges_around, traces
from tests.synthetic import MAIN, Builder


def paths(builder):
    trace = builder.trace()
    return trace.scopes(trace.kernels).tolist()


@holds_for(traces())
def test_paths_and_members_follow_the_rule(trace):
    expected = [[trace.names(r) for r in ranges_around(trace, k)] for k in trace.kernels]
    assert trace.scopes(trace.kernels).tolist() == ["/".join(names) for names in expected]

    assert trace.scopes(trace.kernels[-1:]).tolist() == ["/".join(names) for names in expected[-1:]]

    tables, strings = trace._tables, trace._tables.strings
    innermost = strings.take(attribution.innermost_names(tables, trace.kernels))
    assert innermost.tolist() == [names[-1] if names else "" for names in expected]
    members = attribution.scope_members(tables, trace.kernels).once_by_name()
    slices = zip(*members.slices, strings.take(members.name_id), strict=True)
    found = [(row, name) for first, stop, name in slices for row in members.order[first:stop]]
    pairs = [(row, name) for row, names in enumerate(expected) for name in sorted(set(names))]
    assert sorted(found) == pairs


@holds_for(traces())
def test_a_scope_spans_its_work_on_each_stream(trace):
    work = defaultdict(list)
    for row in [*trace.kernels, *trace.memcpys, *trace.memsets]:
        for scope in ranges_around(trace, row):
            work[scope.id, row.device_id, row.stream_id] += [row.start, row.end]
    spans = attribution.scope_spans(trace._tables)
    found = spans[["range_id", "device_id", "stream_id", "start", "end"]].tolist()
    assert sorted(found) == sorted((*key, min(times), max(times)) for key, times in work.items())
    assert (np.diff(spans["start"]) >= 0).all()


@holds_for(st.lists(st.integers(0, 60)), st.lists(st.integers(0, 62)))
def test_find_gives_the_first_match(keys, wanted):
    keys.sort()
    found = _groups.find(np.array(keys, np.uint64), np.array(wanted, np.uint64))
    assert found.tolist() == [keys.index(key) if key and key in keys else -1 for key in wanted]


def test_work_belongs_to_the_scope_that_launched_it():
    b = Builder()
    b.scope("first", 0, 10)
    b.scope("second", 10, 100)
    b.kernel("k", 50, 60, launch=5)
    assert paths(b) == ["first"]


def test_only_worker_threads_borrow_scopes():
    b = Builder(worker_threads=frozenset({2}))
    b.scope("backward", 0, 100)
    b.scope("hook", 10, 20, thread=2)
    b.kernel("autograd", 30, 31, launch=15, thread=2)
    b.kernel("loader", 40, 41, launch=16, thread=3)
    assert paths(b) == ["backward/hook", ""]


def test_every_node_of_a_replay_belongs_to_its_launch():
    b = Builder()
    b.scope("replay", 0, 10)
    launch = b.call("cudaGraphLaunch", 1, 2)
    for node in range(3):
        b.kernel("k", 20 + node, 21 + node, correlation_id=launch, graph_id=1, graph_node_id=node)
    assert paths(b) == ["replay"] * 3


def test_a_suspended_task_holds_only_what_it_launched():
    b = Builder()
    for name, runs in {"one": [(0, 10), (20, 30)], "two": [(10, 20), (40, 50)]}.items():
        scope = b.scope(name, runs[0][0], runs[1][1], source="task")
        for start, end in runs:
            b.add("task_runs", start=start, end=end, thread_id=MAIN, range_id=scope, name_id=name)
    for launch in (5, 15, 25, 35, 45):
        b.kernel("k", 100 + launch, 101 + launch, launch=launch)
    assert paths(b) == ["one", "two", "one", "", "two"]


def test_context_rows_attribute_a_batch():
    b = Builder()
    b.scope("step", 0, 10)
    b.kernel("k", 20, 30, launch=5)
    whole = b.tables()
    host = {name: whole[name] for name in ("api_calls", "ranges")}
    batch = cm.Trace(replace(whole, arrays={"kernels": whole["kernels"]}, context=host))
    assert batch.summary(by="scope")[["name", "total_ns"]].tolist() == [("step", 10)]


def test_a_trace_without_calls_says_how_to_record_them():
    b = Builder()
    b.scope("step", 0, 10)
    b.kernel("k", 1, 2)
    with pytest.raises(cm.Error, match="'default' preset"):
        b.trace().summary(by="scope")
    assert len(attribution.scope_spans(b.tables())) == 0
