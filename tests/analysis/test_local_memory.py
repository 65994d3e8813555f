"""A kernel's own local memory is exact or unknown, whatever the driver reserves."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cuda_monitor.tables.info import Reservation
from tests.analysis.test_occupancy import H100, launch, one
from tests.synthetic import T0, Builder


def occupancy_of(launches, reservations=()):
    """Each launch is a name and its total a thread. The first begins at 1000, the next at 2000."""
    shifted = [Reservation(size, T0 + first, T0 + last) for size, first, last in reservations]
    b = Builder(devices=(replace(H100, reservations=tuple(shifted)),))
    for number, (name, total) in enumerate(launches, 1):
        launch(b, name, 10 * number, 1_000 * number, 1_000 * number + 100, local=total - 928)
    return b.trace().occupancy()


def local_of(launches, reservations=()):
    rows = occupancy_of(launches, reservations)
    return {(row["name"], None if np.isnan(row.local_bytes) else row.local_bytes) for row in rows}


def test_what_the_driver_comes_to_reserve_is_no_kernels_own():
    before = [("early", 576), ("framed", 608), ("early", 576)]
    after = [("early", 928), ("late", 928), ("framed", 960), ("late", 928), ("framed", 960)]
    answers = [(576, 1000, 2000), (928, 4000, 6000)]
    found = sorted(
        occupancy_of([*before, *after], answers)[["name", "count", "local_bytes"]].tolist()
    )
    assert found == [("early", 3, 0), ("framed", 3, 32), ("late", 2, 0)]


def test_totals_alone_give_only_a_bound():
    rows = occupancy_of([("a", 576), ("big", 976), ("a", 576), ("last", 608)])
    assert np.isnan(rows.local_bytes).all()
    assert dict(rows[["name", "least_local_bytes"]].tolist()) == {"a": 0, "big": 400, "last": 0}


def test_the_drivers_answers_settle_the_rest():
    launches = [("a", 3216), ("b", 608), ("a", 3216), ("b", 608)]
    assert local_of(launches, [(576, 1000, 2000)]) == {("a", 2640), ("b", 32)}


def test_a_part_that_shrinks_gives_no_kernel_local_memory():
    answers = [(576, 1000, 3000), (1104, 2000, 2000)]
    rows = occupancy_of([("a", 576), ("in another context", 1104), ("a", 576)], answers)
    assert not (rows.local_bytes > 0).any()
    assert not rows.least_local_bytes.any()


def test_a_spill_shows_even_if_no_other_kernel_ran():
    row = one(unasked := replace(H100, reservations=()), registers=255, local=2640)
    assert np.isnan(row.local_bytes)
    assert 1500 < row.least_local_bytes <= 2640
    assert one(unasked, registers=255).least_local_bytes == 0


@given(
    frames=st.lists(st.sampled_from([0, 0, 32, 352, 400, 2640]), min_size=4, max_size=4),
    order=st.lists(st.integers(0, 3), min_size=1, max_size=12),
    grows_at=st.integers(0, 12),
    asked=st.sets(st.integers(0, 11)),
)
def test_no_figure_is_wrong(frames, order, grows_at, asked):
    parts = [576 if number < grows_at else 928 for number in range(len(order))]
    launches = [(str(each), part + frames[each]) for each, part in zip(order, parts, strict=True)]
    answers = [(parts[n], 1000 * n + 1000, 1000 * n + 1000) for n in asked if n < len(order)]
    rows = occupancy_of(launches, answers)
    truth = np.array([frames[int(name)] for name in rows["name"]])
    assert (rows.least_local_bytes <= truth).all()
    assert ((rows.local_bytes == truth) | np.isnan(rows.local_bytes)).all()
    assert len(answers) < len(order) or (rows.local_bytes == truth).all()
