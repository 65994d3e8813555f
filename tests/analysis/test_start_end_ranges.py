"""An NVTX start/end range is shown and timed, but nothing is inside it."""

import pytest

import cuda_monitor as cm
from cuda_monitor.analysis import attribution
from cuda_monitor.live.stats.statistics import Statistics
from tests.synthetic import Builder


@pytest.fixture
def trace():
    b = Builder(worker_threads=frozenset({2}), thread_names={100: "main"})
    b.scope("request", 0, 100, source="nvtx_start_end")
    b.scope("request", 5, 200, source="nvtx_start_end")
    b.scope("step", 10, 50, source="nvtx")
    b.scope("upload", 12, 300, source="nvtx_start_end")
    b.kernel("inside", 20, 30, launch=15)
    b.kernel("borrowed", 30, 40, launch=16, thread=2)
    b.kernel("unrelated", 70, 80, launch=60)
    return b.trace()


def test_it_holds_no_work_and_no_ranges(trace):
    assert trace.scopes(trace.kernels).tolist() == ["step", "step", ""]
    assert trace.summary(by="scope")[["name", "count"]].tolist() == [("step", 2)]
    assert trace.names(attribution.scope_spans(trace._tables)).tolist() == ["step"]
    assert trace.idle_gaps().scope.tolist() == [""]
    with pytest.raises(cm.Error, match="start/end range, which holds no work"):
        trace.select(scope="request")


def test_its_host_time_is_counted(trace):
    statistics = Statistics(10)
    statistics.add(trace._tables)
    rows = statistics.table("scope", recent=False)[["name", "count", "total_ns", "kernel_count"]]
    assert sorted(rows.tolist()) == [
        ("request", 2, 295, 0),
        ("step", 1, 40, 2),
        ("upload", 1, 288, 0),
    ]


@pytest.mark.parametrize("name", ["trace.zip", "trace.json"])
def test_files_keep_it_apart(trace, tmp_path, name):
    trace.export(tmp_path / name)
    loaded = cm.load(tmp_path / name)
    assert loaded.ranges.source.tolist() == trace.ranges.source.tolist()
    assert loaded.scopes(loaded.kernels).tolist() == ["step", "step", ""]
