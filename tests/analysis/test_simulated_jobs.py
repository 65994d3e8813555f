"""Jobs with tensor, data and pipeline groups. benchmarks/stragglers.py runs far more of them."""

from dataclasses import replace

import numpy as np
import pytest

from cuda_monitor.analysis import ranks
from cuda_monitor.analysis.rank_profile import profile
from cuda_monitor.analysis.ranks import waits
from cuda_monitor.analysis.ranks.clocks import estimate_clocks
from cuda_monitor.display.report.job import of_job
from tests.simulated_jobs import MS, Job, Simulation, random_job


def profiles(simulation, unnamed=()):
    return [profile(trace, str(n), unnamed) for n, trace in enumerate(simulation.traces())]


def named(found):
    return [(straggler.profile.rank, straggler.cause) for straggler in found.stragglers]


@pytest.mark.parametrize("fault", ["gpu", "host", "tenth", "in turn", ""])
@pytest.mark.parametrize(("size", "seed"), [(8, 0), (8, 1), (16, 2)])
def test_only_the_planted_rank_is_named(size, seed, fault):
    job = random_job(size, fault, seed)
    found = ranks.compare(profiles(Simulation(job)))
    cause = {"gpu": "gpu", "host": "host", "tenth": "host"}.get(fault)
    assert named(found) == ([(job.slow, cause)] if cause else [])
    assert found.compared == size


@pytest.mark.parametrize("has_groups", [True, False])
@pytest.mark.parametrize("layout", [(2, 2, 4), (1, 8, 3), (8, 2, 1)], ids=str)
def test_clocks_that_are_seconds_apart_and_drift_are_aligned(layout, has_groups):
    job = Job(*layout, clock_error_ns=10_000 * MS, drift=20e-6, has_groups=has_groups)
    simulation = Simulation(job)
    found = [clock.offset_ns for clock in ranks.compare(profiles(simulation)).clocks.values()]
    assert found == pytest.approx(simulation.offsets - simulation.offsets[0], abs=0.2 * MS)


def test_stalls_within_a_host_do_not_move_its_clock_by_a_step():
    simulation = Simulation(Job(8, 2, fault="in turn", severity=0.5, jitter=0.01, steps=30))
    clocks = ranks.compare(profiles(simulation)).clocks.values()
    assert all(abs(clock.offset_ns) < 0.2 * MS and not clock.is_in_doubt for clock in clocks)


def test_an_offset_that_may_be_whole_steps_off_is_said_to_be_unknown():
    job = Job(data=16, jitter=0.001, clock_error_ns=10_000 * MS, unrecorded=0.3)
    simulation = Simulation(job)
    found = ranks.compare(profiles(simulation))
    _, clock = found.clocks.values()
    assert abs(clock.offset_ns - np.diff(simulation.offsets)[0]) <= clock.error_ns + MS
    assert "1 of 2 clocks are unknown" in " ".join(of_job(found, [], {}, (), []).lines)


@pytest.mark.parametrize(
    ("size", "fault", "seed", "unrecorded"),
    [
        pytest.param(32, "host", 31081, 0.25, id="as many steps, but not the same"),
        pytest.param(64, "host", 31066, 0.25, id="one of many fits is whole by chance"),
        pytest.param(16, "host", 31056, 0.25, id="a step away, the clocks would agree"),
        pytest.param(256, "tenth", 31007, 0, id="another stage's collectives fit too"),
    ],
)
def test_a_clock_is_within_its_stated_error(size, fault, seed, unrecorded):
    simulation = Simulation(replace(random_job(size, fault, seed), unrecorded=unrecorded))
    clocks = estimate_clocks(profiles(simulation)).values()
    for clock, offset in zip(clocks, simulation.offsets - simulation.offsets[0], strict=True):
        assert abs(clock.offset_ns - offset) < (clock.error_ns + MS if clock.is_in_doubt else MS)


def test_each_group_has_its_row_and_one_of_the_stragglers_is_named():
    job = Job(tensor=2, data=4, fault="gpu", slow=5, severity=0.5, has_groups=True)
    found = ranks.compare(profiles(Simulation(job)))
    assert found.stragglers[0].channel.group in ("tensor 4", "data 1")
    rows = {row["group"]: row for row in found.collectives}
    assert {group: row["processes"] for group, row in rows.items()} == {
        **{f"tensor {leader}": 2 for leader in (0, 2, 4, 6)},
        **{f"data {leader}": 4 for leader in (0, 1)},
    }
    # 16 MiB in about 2.05 ms, of which each link of four ranks carries one and a half times.
    assert rows["data 0"]["bus_bytes_per_s"] == pytest.approx(1.5 * 2**24 / 2.02e-3, rel=0.05)


def test_a_kernel_that_ends_together_is_a_collective_and_one_that_computes_is_not():
    simulation = Simulation(Job(data=4, fault="host", slow=2, severity=0.5, all_reduce="my_sum"))
    unnamed = ranks.find_unnamed_collectives(profiles(simulation))
    assert unnamed == {"my_sum"}
    assert named(ranks.compare(profiles(simulation, unnamed))) == [(2, "host")]


@pytest.mark.parametrize("fault", ["gpu", "host"])
def test_such_a_kernel_is_found_where_the_hosts_recorded_different_steps(fault):
    job = Job(data=24, fault=fault, slow=2, severity=0.5, all_reduce="my_sum", unrecorded=0.25)
    simulation = Simulation(job)
    assert len({len(trace["kernels"]) for trace in simulation.traces()}) == 3
    unnamed = ranks.find_unnamed_collectives(profiles(simulation))
    assert unnamed == {"my_sum"}
    assert named(ranks.compare(profiles(simulation, unnamed))) == [(2, fault)]


def test_matching_a_part_at_a_time_changes_nothing(monkeypatch):
    found = profiles(Simulation(Job(tensor=2, data=4, fault="host", slow=3, has_groups=True)))
    whole = ranks.compare(found)
    monkeypatch.setattr(waits, "_KERNELS_AT_ONCE", 100)
    in_parts = ranks.compare(found)
    for column in ("count", "wait_ns", "transfer_ns"):
        np.testing.assert_array_equal(in_parts.collectives[column], whole.collectives[column])
    assert in_parts.stragglers[0].delay_ns == whole.stragglers[0].delay_ns
