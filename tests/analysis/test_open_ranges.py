"""Many ranges that are open together, and the arithmetic on slices that keeps them cheap."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

import cuda_monitor as cm
from cuda_monitor.analysis import attribution, slices
from cuda_monitor.display.report import of_trace
from cuda_monitor.display.report.page import page
from cuda_monitor.live.stats.statistics import Statistics
from tests.analysis.strategies import holds_for
from tests.synthetic import Builder

KERNELS = 4000


@st.composite
def sliced_values(draw):
    values = draw(st.lists(st.integers(0, 9) | st.integers(0, 2**40), min_size=1, max_size=40))
    positions = st.integers(0, len(values) - 1)
    found = sorted(draw(st.lists(st.tuples(st.integers(0, 3), positions, positions))))
    groups, one, other = np.array(found, np.int32).reshape(-1, 3).T
    edges = slices.Slices(np.minimum(one, other), np.maximum(one, other) + 1)
    return np.array(values, np.int64), edges, groups


@holds_for(sliced_values())
def test_sums_and_extremes_of_slices(case):
    values, edges, _ = case
    parts = [values[first:stop] for first, stop in zip(*edges, strict=True)]
    assert edges.sums(values).tolist() == [part.sum() for part in parts]
    assert edges.extremes(values, np.minimum).tolist() == [part.min() for part in parts]
    assert edges.extremes(values, np.maximum).tolist() == [part.max() for part in parts]


@holds_for(sliced_values(), st.sampled_from([0, 1000]))
def test_both_ways_of_describing_slices_agree_with_numpy(case, cost):
    values, edges, groups = case
    repeats = 1 + np.arange(len(values)) ** 2 % 5
    with mock.patch.multiple(slices, _WAVELET_COST_PER_VALUE=cost, _WAVELET_COST_PER_SLICE=cost):
        found, statistics = edges.describe(values, repeats, groups)
    assert found.tolist() == sorted(set(groups))
    for group, *row in zip(found, *statistics, strict=True):
        own = zip(edges.first[groups == group], edges.stop[groups == group], strict=True)
        part = np.concatenate([values[a:b].repeat(repeats[a:b]) for a, b in own])
        assert row[:4] == [len(part), part.sum(), part.min(), part.max()]
        assert row[4:] == pytest.approx(np.percentile(part, [50, 99]))


def serving(requests):
    """Kernels in short steps, among requests that are given by their first and last kernels."""
    builder = Builder()
    for number, (first, last) in enumerate(requests):
        builder.scope(f"request {number}", 10 * first, 10 * last + 5)
    for index in range(KERNELS):
        if index % 10 == 0:
            builder.scope("step", 10 * index + 1, 10 * index + 99)
        builder.kernel("k", 10 * index + 3, 10 * index + 4 + index * 7 % 13, launch=10 * index + 2)
    return builder.trace()


LEFT_OPEN = [(0, KERNELS)] * 1000
IN_FLIGHT = [(first, first + 1000 + first * 37 % 2000) for first in range(0, KERNELS, 8)]


@pytest.fixture(scope="module")
def traces():
    return serving([]), serving(LEFT_OPEN), serving(IN_FLIGHT)


def test_each_request_has_the_kernels_that_were_launched_while_it_was_open(traces):
    trace = traces[-1]
    durations = trace.kernels.end - trace.kernels.start
    summary = {row.name: row for row in trace.summary(by="scope")}
    for number, (first, last) in enumerate(IN_FLIGHT):
        own, row = durations[first : last + 1], summary[f"request {number}"]
        assert (row["count"], row.total_ns, row.p50_ns) == (len(own), own.sum(), np.median(own))
    paths = trace.scopes(trace.kernels)
    for index in range(0, KERNELS, 40):
        names = [f"request {n}" for n, span in enumerate(IN_FLIGHT) if span[0] <= index <= span[1]]
        assert paths[index] == "/".join([*names, "step"])


@pytest.mark.parametrize(
    "question",
    [
        lambda trace: Statistics(50).add(trace._tables),
        lambda trace: trace.summary(by="scope"),
        lambda trace: attribution.scope_spans(trace._tables),
        lambda trace: trace.select(scope="step"),
        lambda trace: cm.diff(trace, trace, by="scope"),
        lambda trace: page(of_trace(trace._tables), trace._tables),
    ],
    ids=["watch", "summary", "scope_spans", "select", "diff", "report"],
)
def test_memory_does_not_grow_with_kernels_times_depth(traces, question):
    def peak(trace):
        tracemalloc.start()
        try:
            question(trace)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    question(traces[0])
    plain, *crowded = map(peak, traces)
    # A report takes 1.5 kB a range. Four bytes for each kernel in each range would be 3 MB or more.
    assert max(crowded) < plain + 2000 * len(LEFT_OPEN)
