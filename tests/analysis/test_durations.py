import numpy as np
import pytest

from cuda_monitor.analysis.durations import Durations
from cuda_monitor.analysis.pieces.tally import DurationTally


@pytest.mark.parametrize(("rows", "longest"), [(7, 1000), (5_000, 12), (2_500_000, 600_000)])
def test_statistics_from_counts_are_those_of_the_rows(rows, longest):
    """The last case has so many distinct pairs that some are counted in several entries."""
    random = np.random.default_rng(rows)
    groups, times = random.integers(0, 3, rows, np.int32), random.integers(0, longest, rows)
    start = random.integers(1, 2**60, rows)
    stats = Durations.of(start, start + times, groups).describe(4)
    assert stats["count"].tolist() == np.bincount(groups, minlength=4).tolist()
    for number in set(groups[:100].tolist()):
        own = times[groups == number]
        exact = [stats[name][number] for name in ("total_ns", "min_ns", "max_ns")]
        assert exact == [own.sum(), own.min(), own.max()]
        found = stats["p50_ns"][number], stats["p99_ns"][number]
        assert found == pytest.approx(np.percentile(own, [50, 99]), rel=1e-12)


@pytest.mark.parametrize("group", [-1, 2])
def test_a_group_that_does_not_exist_is_refused(group):
    times = np.array([1])
    with pytest.raises(IndexError):
        Durations.of(times, times, np.array([group], np.int32)).describe(2)


@pytest.mark.parametrize("count", [3, 2**31])
def test_a_tally_takes_durations_with_counts_of_any_size(count):
    tally = DurationTally()
    tally.add(np.array([1, 0, 1, 1]), np.array([9, 4, 5, 9]), np.array([count, 1, 2, 1]))
    assert tally.sizes(2).tolist() == [1, count + 3]
    assert [tally.nth_smallest(np.array([0, n])).tolist() for n in (1, 2)] == [[4, 5], [4, 9]]
