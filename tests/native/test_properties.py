"""The decoder against the plain reference, over random selections, layouts and buffers."""

import random

import pytest

from tests.native.cases import Case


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
