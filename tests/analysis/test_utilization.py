import numpy as np
import pytest
from hypothesis import strategies as st

import cuda_monitor as cm
from cuda_monitor.analysis.gaps import HOST_CODE, NOT_RECORDED, QUEUED
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.work import is_communication
from cuda_monitor.tables import Strings
from tests.analysis.strategies import holds_for, spans, traces
from tests.synthetic import T0, Builder


def ticks(rows):
    return {tick for row in rows for tick in range(row.start, row.end)}


@holds_for(traces())
def test_the_breakdown_matches_counting_nanoseconds(trace):
    work = [*trace.kernels, *trace.memcpys, *trace.memsets]
    result, gaps = trace.utilization(), trace.idle_gaps(100)
    assert result.device_id.tolist() == sorted({row.device_id for row in work})
    for row in result:
        own = [item for item in work if item.device_id == row.device_id]
        kernels = [k for k in trace.kernels if k.device_id == row.device_id]
        compute = ticks(k for k in kernels if "nccl" not in trace.names(k))
        talk = ticks(k for k in kernels if "nccl" in trace.names(k))
        copy = ticks(item for item in own if "bytes" in item.dtype.names)
        span = max(item.end for item in own) - min(item.start for item in own)
        assert (row.span_ns, row.busy_ns) == (span, len(ticks(own)))
        assert (row.compute_ns, row.copy_ns) == (len(compute), len(copy))
        assert row.communication_ns == len(talk)
        assert row.copy_overlap_ns == len(copy & compute)
        assert row.communication_overlap_ns == len(talk & compute)
        assert row.idle_ns == gaps.duration_ns[gaps.device_id == row.device_id].sum()
    assert trace.idle_gaps(2).duration_ns.tolist() == sorted(gaps.duration_ns)[::-1][:2]


@holds_for(st.lists(spans), st.lists(spans))
def test_intervals_are_sets_of_time(first, second):
    a, b = (Intervals.union(*np.array(x, np.int64).reshape(-1, 2).T) for x in (first, second))
    in_a, in_b = ({tick for span in x for tick in range(*span)} for x in (first, second))
    assert (a.total, a.overlap(b)) == (len(in_a), len(in_a & in_b))


def test_communication_kernels_are_known_by_name():
    talking = ["ncclDevKernel_AllGather_RING_LL(x*)", "void nvshmemi_barrier<1>()", "a::ncclKernel"]
    talking += ["void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(nvshmem_team_t)"]
    others = ["", "gemm", "void syncCleanup()", "void scale<ncclDataType_t>(float*)"]
    assert is_communication(Strings(talking + others)).tolist() == [True] * 4 + [False] * 4


def test_gaps_say_what_the_host_did():
    b = Builder()
    b.scope("load", 1000, 1500)
    b.kernel("a", 10, 100, launch=0)
    b.call("cudaMalloc", 120, 900)
    b.call("cudaEventSynchronize", 0, 5000, thread=5)
    b.kernel("b", 1000, 1100, launch=990)
    b.kernel("c", 1600, 1700, launch=1590)
    b.kernel("d", 1800, 1900, launch=1595)
    b.kernel("e", 1950, 2000)
    assert b.trace().idle_gaps().tolist() == [
        (0, T0 + 100, 900, "cudaMalloc", 780, "", "", "b"),
        (0, T0 + 1100, 500, HOST_CODE, 498, "load", "", "c"),
        (0, T0 + 1700, 100, QUEUED, 100, "", "", "d"),
        (0, T0 + 1900, 50, NOT_RECORDED, 0, "", "", "e"),
    ]


@pytest.mark.parametrize("count", [0, -1, 1.5, None])
def test_the_count_of_gaps_is_checked(count):
    with pytest.raises(cm.Error, match="whole number"):
        Builder().trace().idle_gaps(count)


@holds_for(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 6))), st.permutations(range(50)))
def test_which_times_a_set_of_intervals_holds_and_meets(pairs, times):
    start, length = np.array(pairs, np.int64).reshape(-1, 2).T
    found, times = Intervals.union(start, start + length + 1), np.array(times)
    held = {time for first, more in pairs for time in range(first, first + more + 1)}
    assert found.hold(times).tolist() == [time in held for time in times]
    assert found.hold_ordered(np.arange(50)).tolist() == [time in held for time in range(50)]
    assert found.meet(times, times + 2).tolist() == [bool(held & {t, t + 1, t + 2}) for t in times]
