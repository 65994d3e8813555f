import pytest

import cuda_monitor as cm
from cuda_monitor.analysis.iterations import split
from tests.synthetic import Builder

MARKER = 777


def two_calls():
    b = Builder()
    b.kernel("warm-up", 0, 50)
    for start in (100, 200):
        b.memset(start, start + 10, bytes=MARKER)
    b.kernel("a", 120, 130)
    b.kernel("b", 125, 140, stream_id=8)
    b.kernel("a", 220, 250)
    b.memset(280, 282)
    return b.tables()


def test_calls_hold_their_own_work_without_gaps_or_markers():
    times, kernels = split(two_calls(), MARKER, 2)
    assert times.tolist() == [20, 32]
    expected = [("a", 1, 20), ("b", 0.5, 7.5), ("memset", 0.5, 1)]
    assert kernels[["name", "launches_per_call", "per_call_ns"]].tolist() == expected


def test_a_lost_marker_is_an_error():
    with pytest.raises(cm.UnavailableError, match="3 calls but could tell 2"):
        split(two_calls(), MARKER, 3)


def test_no_work_is_an_error():
    b = Builder()
    b.memset(0, 1, bytes=MARKER)
    with pytest.raises(cm.Error, match="no work on a GPU"):
        split(b.tables(), MARKER, 1)


@pytest.mark.parametrize("options", [{"fn": 3}, {"warmup": -1}, {"repeat": 0}, {"repeat": 2.5}])
def test_bench_checks_its_arguments_before_it_needs_a_gpu(options):
    with pytest.raises(ValueError, match=r"takes a function|whole number"):
        cm.bench(**{"fn": print, **options})
