"""A disk that is nearly full: mocked, and real where a small one can be mounted."""

import errno
import itertools
import os
import shutil
import sys
from contextlib import suppress
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor import formats
from cuda_monitor._disk_room import claim
from cuda_monitor.formats import disk
from cuda_monitor.formats.saved.streaming import TraceWriter
from tests.cli.support import COMMAND, execute, write
from tests.formats import samples
from tests.formats.samples import assert_same, kernels
from tests.standin import build

MB, GB, TB = 10**6, 10**9, 10**12
NEW_DEVICES = itertools.count(1 << 40)
ROOT = Path(__file__).parents[2]


@pytest.fixture
def mocked(monkeypatch):
    """The figures that every disk gives, to a process that has written nothing yet."""
    usage = SimpleNamespace(total=TB, free=TB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    device = next(NEW_DEVICES)
    monkeypatch.setattr(disk, "claim", lambda _, *figures: claim(device, *figures))
    monkeypatch.delenv(disk.RESERVE_VARIABLE, raising=False)
    return usage


def take_all_that_is_allowed(folder, usage, step, others=0):
    """Write until refused, while other processes write `others` times as much. Gives our bytes."""
    taken = 0
    with pytest.raises(OSError, match="kept for the job's own files") as refusal:
        while True:
            disk.require_room(folder, step)
            taken += step
            usage.free -= step * (1 + others)
    assert refusal.value.errno == errno.ENOSPC
    return taken


@pytest.mark.parametrize(
    ("total", "free", "allowed"),
    [
        (64 * MB, 60 * MB, 6 * MB),
        (20 * GB, 5 * GB, 500 * MB),
        (2 * TB, 30 * GB, 3 * GB),
        (2 * TB, 1250 * GB, 1000 * GB),
        (5000 * TB, 20 * TB, 19750 * GB),
    ],
)
def test_nine_tenths_of_the_room_are_kept_up_to_250_gb(tmp_path, mocked, total, free, allowed):
    mocked.total, mocked.free = total, free
    taken = take_all_that_is_allowed(tmp_path / "not/yet/there", mocked, allowed // 1000)
    assert taken == pytest.approx(allowed, rel=0.01)


def test_the_ranks_of_a_job_share_that_tenth(tmp_path, mocked):
    mocked.free = 100 * GB
    take_all_that_is_allowed(tmp_path, mocked, MB, others=7)
    assert mocked.free == pytest.approx(90 * GB, rel=0.001)


def test_small_files_go_on_after_others_have_used_the_room(tmp_path, mocked):
    mocked.free = 200 * GB
    disk.require_room(tmp_path, 0)
    mocked.free = 50 * GB
    assert take_all_that_is_allowed(tmp_path, mocked, MB) == pytest.approx(500 * MB, rel=0.02)


def test_the_last_gigabyte_is_never_taken_and_the_user_can_choose(tmp_path, mocked, monkeypatch):
    mocked.free = 900 * MB
    assert take_all_that_is_allowed(tmp_path, mocked, 1) == 0
    monkeypatch.setenv(disk.RESERVE_VARIABLE, "0.1")
    assert take_all_that_is_allowed(tmp_path, mocked, MB) == 800 * MB
    monkeypatch.setenv(disk.RESERVE_VARIABLE, "20GB")
    with pytest.raises(cm.Error, match="number of gigabytes"):
        TraceWriter(tmp_path / "trace")


def test_a_file_system_without_figures_is_written(tmp_path, mocked):
    mocked.total = mocked.free = 0
    TraceWriter(tmp_path).write(kernels(2))
    assert len(formats.load(tmp_path)["kernels"]) == 2


def test_a_batch_without_room_is_left_out_whole_and_health_says_so_at_once(tmp_path, mocked):
    step = samples.training_step()
    writer = TraceWriter(tmp_path)
    writer.write(step)
    mocked.free = GB + 20_000  # Enough for one table, but not for all.
    with pytest.raises(OSError, match=r"1\.00 GB free"):
        writer.write(step)
    tables = formats.load(tmp_path)
    assert all(len(tables[table]) == len(rows) for table, rows in step.arrays.items())
    assert tables.health.notes[0].startswith("Writing stopped early: The disk of")


def on_a_small_disk(test):
    """Run the test in a process of its own, and give it a folder that holds 16 MiB."""

    @wraps(test)
    def outside(tmp_path):
        mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        mount += ['mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"', tmp_path]
        if not shutil.which("unshare") or execute(*mount, "true").returncode:
            pytest.skip("this system does not allow mounting a small disk")
        call = f"import {__name__} as m; m.{test.__name__}.__wrapped__(m.Path({str(tmp_path)!r}))"
        done = execute(*mount, sys.executable, "-c", call, cwd=ROOT)
        assert done.returncode == 0, done.stderr

    return outside


def noise(count, first=0):
    """Kernels that do not compress to nothing."""
    tables = kernels(count, first)
    tables["kernels"]["grid_x"] = np.random.default_rng(first).integers(0, 2**31, count)
    return tables


def fill(folder, leaving=0):
    with suppress(OSError), (folder / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    os.truncate(folder / "filler", (folder / "filler").stat().st_size - leaving)


@on_a_small_disk
def test_under_run_the_trace_stops_first_and_the_checkpoint_is_written(tmp_path):
    source = """
        import pathlib, random, time
        from tests.standin.gpu import Gpu

        gpu = Gpu()
        manifests = lambda: pathlib.Path("job").glob("*/manifest.json")
        gpu.launch()  # A full batch may not fit at all, so a small one goes first.
        while not any(pathlib.Path("job").glob("*/kernels/*.parquet")):
            time.sleep(0.05)
        while not any("stopped early" in path.read_text() for path in manifests()):
            for _ in range(5000):
                gpu.launch(grid=random.getrandbits(31), block=random.getrandbits(31))
            time.sleep(0.05)
        pathlib.Path("checkpoint").write_bytes(bytes(14_000_000))
    """
    command = [*COMMAND, "run", "--eager", "-o", "job", write(tmp_path / "main.py", source)]
    done = execute(*command, env=build.environment(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "goes on without saving its trace: The disk of" in done.stderr, done.stderr
    trace = cm.load(tmp_path / "job")
    assert len(trace.kernels) > 0
    assert trace.kernels.correlation_id.tolist() == list(range(1, len(trace.kernels) + 1))
    assert "kept for the job's own files" in str(trace.health), trace.health


@on_a_small_disk
def test_health_says_so_even_when_the_job_has_filled_the_disk_to_its_last_block(tmp_path):
    writer = TraceWriter(tmp_path / "trace")
    writer.write(kernels(5))
    fill(tmp_path)
    with pytest.raises(OSError, match="0 B free"):
        writer.write(kernels(5, 5))
    writer.close()
    tables = formats.load(tmp_path / "trace")
    assert len(tables["kernels"]) == 5
    assert "stopped early" in str(tables.health)


@on_a_small_disk
def test_a_trace_is_closed_whole_on_a_disk_that_filled_after_its_last_batch(tmp_path):
    writer = TraceWriter(tmp_path / "trace")
    writer.write(kernels(5))
    writer.write(kernels(5, 5))
    fill(tmp_path)
    writer.close()
    tables = formats.load(tmp_path / "trace")
    assert (len(tables["kernels"]), tables.health.ok, tables.info.finished) == (10, True, True)
    assert not list(tmp_path.rglob(".*"))


@on_a_small_disk
def test_a_save_or_export_that_does_not_fit_leaves_what_was_there(tmp_path):
    names = ["t", "t.zip", "t.json", "t.json.gz", "t.pftrace", "t.csv", "t.csv.gz", "t.html"]
    writers = {tmp_path / name: formats.export if "." in name else formats.save for name in names}
    for path, writer in writers.items():
        writer(samples.training_step(), path)

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    for room in (8192, 0):
        fill(tmp_path, leaving=room)
        before = everything()
        for path, writer in writers.items():
            for target in (path, path.with_name(f"new-{path.name}")):
                with pytest.raises(OSError, match="Make room") as refusal:
                    writer(noise(20_000), target, overwrite=True)
                assert (refusal.value.errno, refusal.value.filename) == (errno.ENOSPC, str(target))
        assert everything() == before
    assert_same(formats.load(tmp_path / "t"), samples.training_step())
