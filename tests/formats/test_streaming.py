"""`TraceWriter`."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor import formats
from cuda_monitor.analysis.attribution import scope_paths
from cuda_monitor.analysis.select import select
from cuda_monitor.formats.saved import parts, storage, streaming
from cuda_monitor.formats.saved.streaming import TraceWriter
from cuda_monitor.tables import Health, Info, Tables, schema
from tests.formats import samples
from tests.formats.samples import kernels
from tests.synthetic import T0

PRELUDE = """
import os, resource, signal, sys
from cuda_monitor.formats.saved import parts, streaming
from tests.formats.samples import kernels
writer = streaming.TraceWriter(sys.argv[1])
"""


def start(program, path):
    command = [sys.executable, "-c", PRELUDE + program, path]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)


def count_in_sequence(tables):
    """The number of kernels, of which none may be missing or repeated."""
    ids = tables["kernels"]["correlation_id"]
    assert ids.tolist() == list(range(1, len(ids) + 1))
    return len(ids)


def test_batches_load_as_one_trace_at_every_moment(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "PART_BATCHES", 4)
    writer = TraceWriter(tmp_path)
    assert not formats.load(tmp_path).info.finished
    for batch in range(10):
        info = Info(start=T0 + batch, end=T0 + batch + 1, thread_names={batch: "t"})
        writer.write(replace(kernels(3, 3 * batch), health=Health(dropped=1), info=info))
        tables = formats.load(tmp_path)
        assert (count_in_sequence(tables), tables.info.finished) == (3 * batch + 3, False)
    writer.close()
    tables = formats.load(tmp_path)
    assert samples.names(tables) == [f"from {3 * (row // 3)}" for row in range(30)]
    assert (tables.info.finished, tables.info.start, tables.info.end) == (True, T0, T0 + 10)
    assert (tables.health, len(tables.info.thread_names)) == (Health(dropped=10), 10)
    expected = [parts.name(0, 3), parts.name(4, 7), parts.name(8, 9)]
    assert sorted(os.listdir(tmp_path / "kernels")) == expected
    with pytest.raises(cm.Error, match="closed"):
        writer.write(kernels(1))


def test_parts_are_closed_by_size_and_when_the_columns_change(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "GROUP_ROWS", 8)
    monkeypatch.setattr(streaming, "PART_BYTES", 3000)
    writer = TraceWriter(tmp_path)
    for batch in range(12):
        writer.write(kernels(8, 8 * batch))
    narrow = np.array([(T0 + 999, 97)], schema.dtype("kernels", ["start", "correlation_id"]))
    writer.write(Tables({"kernels": narrow}))
    writer.close()
    assert 3 <= len(os.listdir(tmp_path / "kernels")) <= 7
    assert count_in_sequence(formats.load(tmp_path)) == 97


def test_late_rows_are_put_in_time_order(tmp_path):
    writer = TraceWriter(tmp_path)
    writer.write(kernels(2, first=2))
    writer.write(kernels(2))
    assert count_in_sequence(formats.load(tmp_path)) == 4


def test_an_unfinished_trace_knows_its_open_scopes_and_counts_no_row_twice(tmp_path):
    whole = samples.training_step()
    early, late = select(whole, end=T0 + 2900), select(whole, start=T0 + 2900)
    writer = TraceWriter(tmp_path)
    writer.write(replace(early, arrays={**early.arrays, "ranges": early["ranges"][:0]}))
    writer.write(late)
    tables = formats.load(tmp_path)
    assert len(tables.with_context("api_calls")) == len(whole["api_calls"])
    assert scope_paths(tables, tables["kernels"])[1] == "step/backward"
    writer.write(Tables())
    assert formats.load(tmp_path).context == {}


def test_small_parts_left_by_an_interrupted_merge_are_not_read_twice(tmp_path):
    writer = TraceWriter(tmp_path / "trace")
    writer.write(kernels(2))
    writer.write(kernels(2, first=2))
    shutil.copy(tmp_path / "trace" / "kernels" / parts.name(1, 1), tmp_path)
    writer.close()
    shutil.copy(tmp_path / parts.name(1, 1), tmp_path / "trace" / "kernels")
    assert count_in_sequence(formats.load(tmp_path / "trace")) == 4


def test_a_load_that_meets_a_merge_starts_again(tmp_path, monkeypatch):
    writer = TraceWriter(tmp_path)
    writer.write(kernels(2))
    writer.write(kernels(2, first=2))
    listing = storage.FolderStorage.files
    monkeypatch.setattr(storage.FolderStorage, "files", lambda *a: (listing(*a), writer.close())[0])
    tables = formats.load(tmp_path)
    assert (count_in_sequence(tables), tables.health.ok) == (4, True)


def test_every_written_batch_loads_after_sigkill(tmp_path):
    program = """
streaming.PART_BATCHES = 5
for batch in range(10**6):
    writer.write(kernels(100, 100 * batch))
    print(batch, flush=True)
"""
    with start(program, tmp_path) as process:
        for _ in range(23):
            process.stdout.readline()
        process.kill()
        written = 23 + len(process.stdout.readlines())
    assert process.returncode == -signal.SIGKILL
    tables = formats.load(tmp_path)
    assert count_in_sequence(tables) in (100 * written, 100 * written + 100)
    assert (tables.info.finished, tables.health.ok) == (False, True)


def test_a_write_that_the_disk_refuses_raises_and_keeps_the_earlier_batches(tmp_path):
    program = """
writer.write(kernels(5))
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
try:
    writer.write(kernels(5, 5))
except OSError as error:
    print(error.errno)
writer.close()
"""
    with start(program, tmp_path) as process:
        assert int(process.stdout.read()) == errno.EFBIG
    assert process.returncode == 0
    tables = formats.load(tmp_path)
    assert (count_in_sequence(tables), tables.info.finished) == (5, False)
    assert tables.health.notes == (f"Writing stopped early: {os.strerror(errno.EFBIG)}.",)
    assert not list(tmp_path.rglob(".*"))


def test_a_forked_child_that_exits_leaves_the_parents_trace_whole(tmp_path):
    program = """
parts.GROUP_ROWS = 4
writer.write(kernels(8))
sizes = lambda: {file: file.stat().st_size for file in writer.path.rglob("*")}
before = sizes()
if not os.fork():
    writer.write(kernels(1))
    writer.close()
    del writer
    sys.exit()
os.wait()
assert sizes() == before
writer.write(kernels(8, 8))
writer.close()
"""
    with start(program, tmp_path) as process:
        assert process.wait() == 0
    assert count_in_sequence(formats.load(tmp_path)) == 16


def test_a_taken_or_unwritable_path_is_refused_at_once(tmp_path):
    TraceWriter(tmp_path / "trace").write(kernels(2))
    with pytest.raises(cm.Error, match="overwrite=True"):
        TraceWriter(tmp_path / "trace")
    with pytest.raises(cm.Error, match=r"Cannot write.*Not a directory"):
        TraceWriter(tmp_path / "trace" / "manifest.json" / "below")
    assert count_in_sequence(formats.load(tmp_path / "trace")) == 2
    TraceWriter(tmp_path / "trace", overwrite=True).close()
    assert os.listdir(tmp_path / "trace") == ["manifest.json"]


@pytest.mark.parametrize("name", ["new/deep/trace", "empty", "old"])
def test_an_abandoned_writer_leaves_the_disk_as_it_was(tmp_path, name):
    def everything():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    (tmp_path / "empty").mkdir()
    formats.save(samples.training_step(), tmp_path / "old")
    before = everything()
    writer = TraceWriter(tmp_path / name, overwrite=True)
    writer.abandon()
    writer.close()
    assert everything() == before
    writer = TraceWriter(tmp_path / name, overwrite=True)
    writer.write(kernels(2))
    writer.abandon()
    tables = formats.load(tmp_path / name)
    assert (tables.arrays.keys(), count_in_sequence(tables)) == ({"kernels"}, 2)


def test_the_program_may_change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = TraceWriter("trace")
    monkeypatch.chdir(tmp_path / "trace")
    writer.write(kernels(1))
    assert count_in_sequence(formats.load(tmp_path / "trace")) == 1
