from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.tables import Tables, schema
from tests.analysis.strategies import holds_for, ranges_around, traces
from tests.synthetic import T0, Builder

STATISTICS = ["count", "total_ns", "mean_ns", "min_ns", "p50_ns", "p99_ns", "max_ns"]
KEYS = {
    "name": lambda trace, k: {trace.names(k)},
    "scope": lambda trace, k: {trace.names(scope) for scope in ranges_around(trace, k)},
    "stream": lambda trace, k: {f"GPU {k.device_id} stream {k.stream_id}"},
    "device": lambda trace, k: {f"GPU {k.device_id}" if k.device_id else "Test GPU"},
}


def statistics(times):
    quantiles = np.percentile(times, [50, 99])
    return [len(times), sum(times), np.mean(times), min(times), *quantiles, max(times)]


@holds_for(traces())
def test_summaries_match_plain_grouping(trace):
    for by, keys in KEYS.items():
        expected = defaultdict(list)
        for kernel in trace.kernels:
            for key in keys(trace, kernel):
                expected[key].append(kernel.end - kernel.start)
        summary = trace.summary(by=by)
        assert sorted(summary.name) == sorted(expected)
        assert (np.diff(summary.total_ns) <= 0).all()
        for row in summary:
            assert [row[n] for n in STATISTICS] == pytest.approx(statistics(expected[row.name]))


@pytest.mark.parametrize("longest", [2**32, 10**12])
def test_quantiles_of_a_large_group(longest):
    times = np.random.default_rng(0).integers(0, longest, 1234).tolist()
    b = Builder()
    for start, time in enumerate(times):
        b.kernel("k", start, start + time)
    summary = b.trace().summary()
    assert summary.dtype.names == ("name", *STATISTICS)
    assert list(summary[0])[1:] == pytest.approx(statistics(times))


def test_graphs_by_replay_and_by_node():
    b = Builder()
    b.kernel("eager", 0, 1, launch=0)
    for start in (100, 200):
        replay = {"correlation_id": b.call("cudaGraphLaunch", start - 5, start), "graph_id": 4}
        b.kernel("k", start, start + 10, graph_node_id=2**40, **replay)
        b.kernel("k", start + 20, start + 50, graph_node_id=2**40 + 1, **replay)
    trace = b.trace()
    nodes = trace.summary(by="graph_node")[["name", "graph_node_id", "count", "total_ns"]]
    assert nodes.tolist() == [("k", 2**40 + 1, 2, 60), ("k", 2**40, 2, 20)]
    assert trace.summary(by="graph")[["graph_id", "count", "mean_ns"]].tolist() == [(4, 2, 50)]


def test_a_whole_replay_counts_as_one_kernel():
    b = Builder()
    b.scope("step", 0, 10)
    b.kernel("eager", 10, 20, launch=1)
    b.replay(30, 130, launch=2, graph_id=9)
    trace = b.trace()
    assert trace.summary()[["name", "total_ns"]].tolist() == [("CUDA graph 9", 100), ("eager", 10)]
    assert trace.summary(by="scope").total_ns.tolist() == [110]
    assert trace.summary(by="graph").total_ns.tolist() == [100]
    assert trace.utilization().compute_ns.tolist() == [110]


def test_copies_have_their_bandwidth():
    b = Builder()
    b.memcpy(0, 1000, bytes=6000, src_kind="pageable")
    b.memcpy(1000, 2000, bytes=2000, src_kind="pageable")
    b.memcpy(5, 5, bytes=8, copy_kind="dtoh", src_kind="device", dst_kind="pinned")
    slow, instant = b.trace().copy_summary()
    assert (slow.name, slow.bytes, slow.bytes_per_s) == (
        "memcpy htod (pageable)",
        8000,
        4e9,
    )
    assert np.isnan(instant.bytes_per_s)


def test_calls_and_launch_latency():
    b = Builder()
    b.kernel("k", 10, 20, launch=0)
    b.kernel("k", 40, 50, launch=10)
    b.kernel("unlaunched", 60, 70)
    b.call("cudaMalloc", 100, 200)
    trace = b.trace()
    assert trace.api_summary()[["name", "count"]].tolist() == [
        ("cudaMalloc", 1),
        ("cudaLaunchKernel", 2),
    ]
    assert trace.launch_latency()[["stream_id", "min_ns", "max_ns"]].tolist() == [(7, 10, 30)]


def test_live_bytes_ignore_memory_from_before_the_trace():
    b = Builder()
    events = [("release", 1, 999), ("allocation", 1, 100), ("allocation", 2, 50)]
    events += [("release", 1, 100), ("allocation", 1, 10)]
    for time, (operation, address, size) in enumerate(events):
        what = {"operation_type": operation, "address": address, "bytes": size}
        b.add("memory", timestamp=time, memory_kind="device", **what)
    b.add("memory", timestamp=9, operation_type="allocation", memory_kind="pinned", bytes=7)
    trace = b.trace()
    assert trace.memory_timeline().live_bytes.tolist() == [0, 100, 150, 50, 60, 7]
    assert trace.memory_timeline().timestamp[-1] == T0 + 9
    expected = [(0, "device", 3, 2, 160, 150, 60), (0, "pinned", 1, 0, 7, 7, 7)]
    assert trace.memory_summary().tolist() == expected


QUESTIONS = [
    *(lambda trace, by=by: trace.summary(by) for by in (*KEYS, "graph", "graph_node")),
    cm.Trace.copy_summary,
    cm.Trace.api_summary,
    cm.Trace.memory_summary,
    cm.Trace.memory_timeline,
    cm.Trace.launch_latency,
    cm.Trace.utilization,
    cm.Trace.idle_gaps,
    cm.Trace.advice,
    lambda trace: cm.diff(trace, trace),
    lambda trace: cm.diff(trace, trace, by="scope"),
]


@pytest.mark.parametrize("question", QUESTIONS)
def test_an_empty_trace_has_empty_answers(question):
    answer = question(cm.Trace(Tables()))
    assert len(answer) == 0
    assert "no " in str(answer).lower()


@pytest.mark.parametrize("table", ["kernels", "memcpys", "api_calls"])
def test_a_missing_column_gives_an_answer_or_a_clear_error(table):
    b = Builder()
    b.scope("step", 0, 100)
    b.kernel("k", 10, 20, launch=1)
    b.memcpy(30, 40, launch=25, src_kind="pageable")
    b.kernel("k", 50, 60, launch=45)
    whole, errors = b.tables(), []
    for missing in whole[table].dtype.names:
        kept = [name for name in whole[table].dtype.names if name != missing]
        rows = np.zeros(len(whole[table]), schema.dtype(table, kept))
        rows[kept] = whole[table][kept]
        trace = cm.Trace(replace(whole, arrays={**whole.arrays, table: rows}))
        assert trace.advice().size == 0
        assert "Trace" in trace._repr_html_()
        for question in [*QUESTIONS, lambda trace: trace.select(scope="step", stream=7)]:
            try:
                question(trace)
            except cm.Error as error:
                errors.append((missing, str(error)))
    assert errors
    assert all(missing in message for missing, message in errors)


def test_a_misspelt_grouping_gets_a_suggestion():
    with pytest.raises(cm.Error, match="Did you mean 'scope'"):
        Builder().trace().summary(by="scopes")


@pytest.mark.parametrize(
    ("kind", "question"),
    [("kernels", cm.Trace.summary), ("kernels", cm.Trace.utilization), ("ranges", QUESTIONS[1])],
)
def test_an_overwritten_name_id_cannot_corrupt_memory(kind, question):
    b = Builder()
    b.scope("step", 0, 10)
    b.kernel("k", 1, 2, launch=0)
    trace = b.trace()
    trace[kind].name_id[0] = 10**6
    with pytest.raises(IndexError):
        question(trace)
