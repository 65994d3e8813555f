"""Two writers that are given the same path."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cuda_monitor as cm
from cuda_monitor import formats
from cuda_monitor.formats import files
from cuda_monitor.formats.saved.streaming import TraceWriter
from tests.formats.samples import assert_same, kernels

WRITER = """
import os, sys
import cuda_monitor as cm
from cuda_monitor.formats.saved.streaming import TraceWriter
from tests.formats.samples import kernels

print("ready", flush=True)
input()
try:
    writer = TraceWriter(sys.argv[1], overwrite=True)
except cm.Error as error:
    sys.exit(print(error))
writer.write(kernels(2))
if not os.fork():  # As a data loader's worker, which outlives a parent that is killed.
    if sys.argv[2:]:
        print("writing", flush=True)
        sys.stdin.read()
    os._exit(0)
os.wait()
print("writing", flush=True)
input()
writer.write(kernels(2, first=2))
writer.close()
"""


def start_writer(*arguments):
    command = [sys.executable, "-c", WRITER, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)


@pytest.mark.parametrize("has_old_trace", [False, True])
def test_of_processes_that_start_together_one_writes_a_whole_trace(tmp_path, has_old_trace):
    if has_old_trace:
        formats.save(kernels(9), tmp_path / "trace")
    processes = [start_writer(tmp_path / "trace") for _ in range(3)]
    assert [process.stdout.readline() for process in processes] == [b"ready\n"] * 3
    for process in processes:
        process.stdin.write(b"\n")
    answers = [process.stdout.readline() for process in processes]
    for process in processes:
        process.communicate(b"\n")
    assert answers.count(b"writing\n") == 1
    assert sum(b"is being written by another process" in answer for answer in answers) == 2
    tables = formats.load(tmp_path / "trace")
    assert tables["kernels"]["correlation_id"].tolist() == [1, 2, 3, 4]
    assert (tables.health.ok, tables.info.finished) == (True, True)
    assert not list(tmp_path.rglob(".*"))


def test_a_killed_writer_does_not_block_the_next_even_if_its_child_lives_on(tmp_path):
    with start_writer(tmp_path, "child lives") as process:
        process.stdin.write(b"\n")
        assert [process.stdout.readline() for _ in range(2)] == [b"ready\n", b"writing\n"]
        with pytest.raises(cm.Error, match="being written"):
            formats.save(kernels(1), tmp_path, overwrite=True)
        process.kill()
        process.wait()
        with pytest.raises(cm.Error, match="overwrite=True"):
            TraceWriter(tmp_path)
        formats.save(kernels(1), tmp_path, overwrite=True)
    assert_same(formats.load(tmp_path), kernels(1))
    assert not list(tmp_path.rglob(".*"))


def test_nothing_replaces_a_trace_that_this_process_is_writing(tmp_path):
    path = tmp_path / "trace.zip"
    writer = TraceWriter(path)
    writer.write(kernels(2))
    with pytest.raises(FileExistsError, match="being written"):
        TraceWriter(path, overwrite=True)
    with pytest.raises(cm.Error, match="not a plain file"):
        formats.export(kernels(1), path, overwrite=True)
    with pytest.raises(FileExistsError, match="belongs to a saved trace"):
        formats.export(kernels(1), path / "manifest.json", overwrite=True)
    writer.write(kernels(2, first=2))
    writer.close()
    assert len(formats.load(path)["kernels"]) == 4


@pytest.mark.parametrize("cause", ["no locks", "deleted"])
def test_a_writer_that_has_lost_its_folder_stops_and_leaves_the_new_trace_alone(
    tmp_path, monkeypatch, cause
):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if cause == "no locks":
        monkeypatch.setattr(fcntl, "flock", refuse)
    first = TraceWriter(tmp_path / "trace")
    first.write(kernels(9))
    if cause == "deleted":
        shutil.rmtree(tmp_path / "trace")
    second = TraceWriter(tmp_path / "trace", overwrite=True)
    second.write(kernels(2))
    with pytest.raises(cm.Error, match="another process writes it now"):
        first.write(kernels(9, first=9))
    first.close()
    second.write(kernels(2, first=2))
    second.close()
    tables = formats.load(tmp_path / "trace")
    assert (len(tables["kernels"]), tables.health.ok, tables.info.finished) == (4, True, True)


def test_a_file_that_appears_during_an_export_is_not_replaced(tmp_path):
    path = tmp_path / "report.csv"
    with pytest.raises(FileExistsError), files.new_file(path, overwrite=False) as draft:
        draft.write_text("late")
        path.write_text("first")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]
