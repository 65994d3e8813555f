"""The resources of kernels, and the advice on them."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.tables import Device
from cuda_monitor.tables.info import Reservation
from tests.synthetic import Builder

ALL_ALONG = (Reservation(928, 0, 2**62),)
H100 = Device(0, "NVIDIA H100 80GB HBM3", 132, 80 << 30, "9.0", reservations=ALL_ALONG)
SLOTS = 132 * 2048


def launch(
    b, name, called, start, end, threads=256, registers=32, shared=0, local=0, blocks=10_000
):
    b.kernel(
        name, start, end, launch=called, grid_x=blocks, block_x=threads,
        registers_per_thread=registers, static_shared_memory=0, dynamic_shared_memory=shared,
        local_memory_total=(928 + local) * SLOTS,
    )  # fmt: skip


def one(device=H100, **resources):
    b = Builder(devices=(device,))
    launch(b, "kernel", 5_000, 10_000, 20_000, **resources)
    return b.trace().occupancy()[0]


def findings(name="mine", duration=1_000_000, other=0, device=H100, **resources):
    b = Builder(devices=(device,))
    for step in range(10):
        called, start = 1_000 + 100 * step, 10_000 + 2_000_000 * step
        b.scope("step", called - 10, called + 50)
        launch(b, name, called, start, start + duration, **resources)
        launch(b, "other", called + 10, start + duration, start + 2_000_000, local=other)
    return {each.rule: each for each in b.trace().advice()}


@pytest.mark.parametrize(
    ("resources", "resident", "fraction", "limiter"),
    [
        ({}, 8, 1, "threads"),
        ({"threads": 32}, 32, 0.5, "blocks"),
        ({"registers": 33}, 6, 0.75, "registers"),
        ({"registers": 255, "threads": 128}, 2, 0.125, "registers"),
        ({"shared": 113 * 1024}, 2, 0.25, "shared memory"),
        ({"shared": 113 * 1024 + 1}, 1, 0.125, "shared memory"),
    ],
)
def test_the_tightest_limit_decides(resources, resident, fraction, limiter):
    row = one(**resources)
    assert (row.resident_blocks, row.occupancy_fraction, row.limiter) == (
        resident,
        fraction,
        limiter,
    )


@pytest.mark.parametrize(
    ("waves", "last", "has_tail"),
    [
        (0.25, 0.25, False),
        (1.125, 0.125, True),
        (2, 1, False),
        (2.75, 0.75, False),
        (40.125, 0.125, False),
    ],
)
def test_a_mostly_empty_last_wave_matters_if_there_are_few(waves, last, has_tail):
    row = one(blocks=int(waves * 132 * 8))
    assert (row.waves, row.last_wave_fraction, row.has_tail) == (waves, last, has_tail)


def test_an_unknown_device_gets_resources_and_no_occupancy():
    row = one(Device(0, compute_capability="99.0"), registers=40)
    assert (row.registers, row.limiter) == (40, "")
    assert np.isnan([row.occupancy_fraction, row.waves, row.local_bytes]).all()


def test_without_resources_the_error_says_what_to_record():
    b = Builder()
    b.kernel("kernel", 0, 1)
    with pytest.raises(cm.UsageError, match="'default' preset"):
        b.trace().occupancy()


def test_a_spill_is_found_from_the_total_of_local_memory():
    found = findings(registers=255, local=2640)
    assert "low_occupancy" not in found
    assert "mine, with 255 registers and 2.64 kB of local" in found["register_spill"].evidence
    assert found["register_spill"].per_step_ns == pytest.approx(990_000 * 2640 / 3660, rel=0.02)


def test_a_spill_is_found_where_the_driver_was_not_asked_and_every_kernel_has_a_frame():
    found = findings(registers=255, local=2640, other=32, device=replace(H100, reservations=()))
    evidence = found["register_spill"].evidence
    assert "at least 2.61 kB of local" in evidence


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"registers": 255}, "255 registers"),
        ({"threads": 32, "shared": 100_000}, "100 kB of shared"),
    ],
)
def test_low_occupancy_names_its_limiter(resources, words):
    assert words in findings(**resources)["low_occupancy"].evidence


@pytest.mark.parametrize(
    "healthy",
    [
        {},
        {"local": 32},
        {"local": 128, "registers": 64},
        {"registers": 255, "shared": 150_000},
        {"registers": 255, "blocks": 132},
        {"registers": 255, "local": 2640, "duration": 20_000},
        {"registers": 255, "local": 144, "name": "sm80_xmma_gemm_bf16"},
    ],
)
def test_nothing_is_found_where_there_is_nothing_to_gain(healthy):
    assert not findings(**healthy).keys() & {"register_spill", "low_occupancy"}


def test_occupancy_matches_that_of_torch_profiler(real_traces):
    """Its estimate is the theoretical occupancy once a kernel has a full wave."""
    path = real_traces / "gpt2_train.json.gz"
    theirs = {
        (event["name"], arguments["est. achieved occupancy %"])
        for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        if "blocks per SM" in (arguments := event.get("args", {}))
    }
    rows = cm.load(path).occupancy()
    # It knows nothing of kernels that have opted in to more shared memory than the usual 48 KiB.
    rows = rows[(rows.waves >= 1) & (rows.shared_bytes <= 48 * 1024)]
    assert len(rows) > 10
    assert {(row["name"], int(100 * row.occupancy_fraction + 0.5)) for row in rows} <= theirs
