"""The decoder against the plain reference, over random selections, layouts and buffers."""

import itertools
import random

import pytest

from tests.native.cases import Case
from tests.native.records import decode, pack


@pytest.mark.parametrize("first_seed", range(0, 1600, 400))
def test_decoder_agrees_with_the_reference(first_seed):
    outcomes = []
    for seed in range(first_seed, first_seed + 400):
        try:
            outcomes.append(Case(random.Random(seed).randint).check())
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    rows, dropped, unknown = map(sum, zip(*outcomes, strict=True))
    assert rows > 2000 and dropped > 0 and unknown > 200, "the cases have become too tame"


def test_one_odd_time_in_an_orderly_run_is_always_noticed():
    """The decoder tells which tables need no sorting or checking, and must never be wrong."""
    odd_times = (0, -1, 1, 15, 25, 55, 2**63 - 1, -(2**63))
    for row, column, time in itertools.product(range(6), ("start", "end"), odd_times):
        rows = [{"start": start, "end": start + 5} for start in range(10, 70, 10)]
        rows[row][column] = time
        tables = decode({"memsets": ["start", "end"]}, pack("memset", rows))
        valid = [(r["start"], r["end"]) for r in rows if 0 < r["start"] <= r["end"]]
        assert tables["memsets"].tolist() == sorted(valid, key=lambda span: span[0])
        assert tables.health.incomplete == len(rows) - len(valid)
