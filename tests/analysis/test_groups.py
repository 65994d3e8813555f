import numpy as np
import pytest

from cuda_monitor.analysis import _groups
from cuda_monitor.analysis.columns import group, pick


@pytest.mark.parametrize("distinct", [1, 7, 40_000])
@pytest.mark.parametrize("shift", [0, 32, 48])
def test_groups_are_numbered_as_they_first_appear(distinct, shift):
    random = np.random.default_rng(distinct)
    wide = random.integers(0, distinct, 20_000, np.uint64).repeat(2) << np.uint64(shift)
    narrow = random.integers(-1, 2, len(wide), np.int32)
    numbers = {}
    pairs = zip(wide.tolist(), narrow.tolist(), strict=True)
    expected = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
    groups, firsts = group(wide, narrow)
    assert groups.tolist() == expected
    assert firsts.tolist() == np.unique(expected, return_index=True)[1].tolist()
    assert _groups.first_rows(wide).tolist() == sorted(np.unique(wide, return_index=True)[1])


@pytest.mark.parametrize("disorder", [0, 20, 500])
def test_find_gives_the_first_match_for_queries_in_any_order(disorder):
    random = np.random.default_rng(disorder)
    keys = np.cumsum(random.integers(0, 3, 3_000)).astype(np.uint64) + np.uint64(1)
    wanted = (np.arange(3_100) + random.integers(0, disorder + 1, 3_100)).astype(np.uint64)
    firsts = dict(zip(keys[::-1].tolist(), range(len(keys))[::-1], strict=True))
    assert _groups.find(keys, wanted).tolist() == [firsts.get(key, -1) for key in wanted.tolist()]


def test_pick_fills_in_what_is_missing_and_refuses_what_lies_beyond():
    values = np.arange(10, 20)[::2]
    assert pick(values, np.array([4, -1, 0], np.int32), -7).tolist() == [18, -7, 10]
    with pytest.raises(IndexError):
        pick(values, np.array([5], np.int32))
