"""Which dumps stay when there is not room for all."""

import errno
import os
import shutil

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor import formats
from cuda_monitor.live.flight.dumps import DumpFolder
from tests.live.fakes import kernels, second
from tests.synthetic import T0

SMALL = kernels("abc")


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def survivors(folder, reasons):
    """Write a dump for each reason, and give the positions of those that are left."""
    paths = [folder.write(SMALL, reason, "") for reason in reasons.split()]
    return [index for index, path in enumerate(paths) if path.exists()]


@pytest.mark.parametrize("limit", ["count", "bytes"])
@pytest.mark.parametrize(
    ("room", "reasons", "left"),
    [
        (3, "hang hang request request request", [0, 1, 4]),
        (3, "exception signal slow slow slow", [0, 1, 4]),
        (4, "slow slow request request request request", [0, 1, 4, 5]),
        (3, "hang exception exception exception exception", [0, 1, 4]),
        (3, "hang hang hang request", [0, 2, 3]),
        (2, "signal slow hang", [1, 2]),
        (1, "hang exception request request", [0, 1, 3]),
        (1, "request hang hang", [2]),
    ],
)
def test_the_least_valuable_go_first(tmp_path, limit, room, reasons, left):
    limits = room, 1 << 30
    if limit == "bytes":
        one = size(DumpFolder(tmp_path / "trial", *limits).write(SMALL, "hang", ""))
        limits = 100, room * one + one // 2
    assert survivors(DumpFolder(tmp_path / "dumps", *limits), reasons) == left


def test_a_dump_that_was_taken_away_frees_its_place(tmp_path):
    folder = DumpFolder(tmp_path, 2, 1 << 30)
    first = folder.write(SMALL, "request", "")
    shutil.rmtree(folder.write(SMALL, "request", ""))
    folder.write(SMALL, "request", "")
    assert first.exists()


def test_a_dump_over_the_limit_keeps_its_end_and_the_unfinished_work(tmp_path):
    builder = second()
    for start in np.random.default_rng(0).integers(1, 10**12, 20_000).tolist():
        builder.kernel("work", start, start + start % 9973)
    builder.kernel("stuck", -T0, -T0)
    tables = builder.tables()
    limit = size(DumpFolder(tmp_path, 9, 1 << 30).write(tables, "hang", "")) // 2
    path = DumpFolder(tmp_path, 9, limit).write(tables, "hang", "")
    trace = cm.load(path)
    assert size(path) <= limit
    assert 2_000 < len(trace.kernels) < 20_000
    assert trace.kernels["end"][-1] == tables["kernels"]["end"][-1]
    assert list(trace.names(trace["incomplete_kernels"])) == ["stuck"]
    assert "max_dump_bytes" in str(trace.health)


def test_on_a_full_disk_a_fault_takes_the_room_of_routine_dumps(tmp_path, monkeypatch):
    def save(tables, path, save=formats.save):
        if len(list(tmp_path.glob("dump-*"))) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(tables, path)

    monkeypatch.setattr(formats, "save", save)
    folder = DumpFolder(tmp_path, 9, 1 << 30)
    assert survivors(folder, "request request hang") == [1, 2]
    with pytest.raises(OSError, match="No space"):
        folder.write(SMALL, "request", "")
    folder.write(SMALL, "exception", "")
    with pytest.raises(OSError, match="No space"):
        folder.write(SMALL, "hang", "")
    assert [path.name.split("-")[-1] for path in sorted(tmp_path.iterdir())] == [
        "hang",
        "exception",
    ]
