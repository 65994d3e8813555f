"""What the report on one trace says."""

import json
import os
import re
from pathlib import Path

import pytest

from cuda_monitor import formats
from cuda_monitor.analysis.scope_tree import scope_tree
from cuda_monitor.display.source import SourceFiles, short_paths
from tests.analysis.jobs import Job
from tests.synthetic import MS, T0, US, Builder
from tests.synthetic_origins import OriginBuilder, training

SCRIPT = "def main():\n    y = net(x)  # [red]<b>\n    y.to('cpu')\n\n\ndef other():\n    pass\n"


@pytest.fixture
def report(cli):
    def run(tables, *options):
        formats.save(tables, "run.zip", overwrite=True)
        return cli("report", "run.zip", *options)

    return run


def as_json(report, *arguments):
    return json.loads(report(*arguments, "--format", "json").out)


def rows_under(heading, text):
    """The cells of each row of a table."""
    body = text.split(f"\n{heading}\n")[1].split("\n\n")[0].rsplit("─\n")[-1]
    return [re.split(r"(?<=\S)  +", line) for line in body.splitlines()]


@pytest.fixture(scope="module")
def healthy():
    """Three seconds of start-up, and then 20 steps of 10 ms that keep the GPU busy."""
    job = Job(program="train.py")
    job.kernel(MS, "initialise")
    job.now += 3000 * MS
    for _ in range(20):
        with job.scope("step"):
            with job.scope("forward"), job.scope("cub::DeviceReduce::Sum"):
                job.kernel(2 * MS, "sum")
            with job.scope("backward"):
                job.kernel(8 * MS, "gemm")
    return job.finish()._tables


def test_the_verdict_leads_and_is_about_the_steady_steps(report, healthy):
    lines = report(healthy).out.splitlines()
    assert lines[0].startswith("train.py on Test GPU: 20 steady steps. Start-up (3.00 s)")
    assert lines[1].startswith("A step takes 10.0 ms: kernels 10.0 ms")
    assert (lines[4], lines[5][:9]) == ("Advice", "No advice")
    found = as_json(report, healthy)
    assert found["steps"]["count"] == 20
    assert found["steps"]["median_ns"] == pytest.approx(10 * MS, rel=0.01)
    assert found["steps"]["busy_fraction"] > 0.99
    assert [kernel["name"] for kernel in found["kernels"]] == ["gemm", "sum"]


def test_the_whole_trace_a_window_or_a_scope(report, healthy):
    def counts(*options):
        return {row["name"]: row["count"] for row in as_json(report, healthy, *options)["kernels"]}

    assert counts("--whole") == {"gemm": 20, "sum": 20, "initialise": 1}
    assert counts("--end", "1s") == {"initialise": 1}
    assert counts("--start", "3101ms", "--whole") == {"gemm": 10, "sum": 9}
    assert counts("--scope", "forward") == {"sum": 20}
    assert "keeps the GPU busy for 20% of it" in report(healthy, "--scope", "forward").out
    assert "is busy for 6% of that time" in report(healthy, "--whole").out
    assert as_json(report, healthy, "--whole")["steps"]["count"] == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--start 9s", "the trace lasts 3.20 s"),
        ("--start 2 --end 1", "must end after its start"),
        ("--start soon", "such as 2.5s"),
        ("--scope froward", "forward"),
        ("--section lines", "no Python stacks"),
    ],
)
def test_a_part_that_is_not_there_is_one_line(report, healthy, options, words):
    report(healthy, *options.split()).assert_mistake(words)


def test_scopes_are_a_tree_of_runs_without_the_ranges_of_libraries(report, healthy):
    rows = rows_under("Scopes", report(healthy).out)
    assert [(row[0], row[1], row[-3], row[-1]) for row in rows] == [
        ("step", "100.0%", "20", "10.0 ms"),
        ("  backward", "80.0%", "20", "8.00 ms"),
        ("  forward", "20.0%", "20", "2.00 ms"),
    ]


def test_numbered_steps_are_one_scope_with_its_host_time(report):
    b = Builder()
    for step in range(3):
        b.scope(f"ProfilerStep#{step}", step * MS, step * MS + 900 * US)
        b.kernel("k", step * MS + 2, step * MS + 2 + 50 * US, launch=step * MS + 1)
    rows = scope_tree(b.tables())[["path", "runs", "host_ns", "gpu_ns"]]
    assert rows.tolist() == [("ProfilerStep", 3, 900 * US, 50 * US)]
    assert as_json(report, b.tables(), "--scope", "ProfilerStep")["kernels"][0]["count"] == 3


def test_a_scope_gets_only_the_findings_that_are_placed_in_it(report):
    job = Job()
    for _ in range(10):
        with job.scope("step"):
            with job.scope("forward"):
                job.kernel(5 * MS, "cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1")
            with job.scope("backward"):
                job.kernel(5 * MS, "gemm")
    tables = job.finish()._tables
    assert "in scope forward\n   Fix: " in report(tables, "--scope", "forward").out
    assert "No advice" in report(tables, "--scope", "backward").out


def test_scopes_of_a_forward_pass_or_a_capture_stand_under_their_launch():
    rows = scope_tree(training().tables())
    assert rows[["path", "runs", "total_ns"]].tolist() == [
        ("step", 2, 254),
        ("step/value", 0, 32),
        ("step/backward", 2, 16),
        ("step/backward/block", 0, 16),
        ("step/forward", 2, 14),
        ("step/forward/block", 2, 2),
    ]


def test_blank_columns_are_left_out_and_memory_is_shown_if_recorded(report):
    b = OriginBuilder()
    for device in (0, 1):
        b.kernel("k", 2, MS, launch=1, device_id=device, origin=b.origin("/a/net.py:7:f"))
    shown = report(b.tables()).out
    assert "\nDevices\n" in shown
    assert not any(word in shown for word in ("comm.", "backward", "Memory", "peak"))
    b.add("memory", timestamp=1, operation_type="allocation", memory_kind="device", bytes=10**9)
    b.tensor(1, 64, 3 * 10**6, 4 * 10**6, origin=1)
    shown = report(b.tables()).out
    assert "Tensors take 4.00 MB of a GPU at most." in shown
    assert "1.00 GB" in rows_under("Memory", shown)[0]
    assert rows_under("Tensors at the peak of memory", shown)[0][:3] == [
        "net.py:7",
        "75.0%",
        "3.00 MB",
    ]


def test_modules_are_a_tree_and_every_origin_table_has_all_the_time(report):
    tables = training().tables()
    names = [row[0] for row in rows_under("Modules", report(tables, "--whole").out)]
    assert names[names.index("Net") :] == [
        "Net",
        "  layers",
        "    layers.0",
        "      layers.0.fc",
        "    layers.1",
    ]
    found = as_json(report, tables, "--whole")
    for section in ("lines", "operators", "shapes"):
        assert sum(row["total_ns"] for row in found[section]) == 2 * 127
    (fc,) = (row for row in found["modules"] if row["name"] == "layers.0.fc")
    assert (fc["total_ns"], fc["backward_ns"]) == (18, 16)


def from_script(path, *, is_edited=False):
    path.write_text(SCRIPT)
    if not is_edited:
        os.utime(path, ns=(T0 - MS, T0 - MS))
    b = OriginBuilder()
    b.kernel("k", 2, 3 * MS, launch=1, origin=b.origin(f"{path}:2:main"))
    b.memcpy(3 * MS, 5 * MS, launch=5, origin=b.origin(f"{path}:3:main"))
    b.kernel("j", 5 * MS, 6 * MS, launch=9, origin=b.origin(f"{path}:7:main"))
    return b.tables()


def test_lines_have_their_source_text_and_copies_count(report, tmp_path):
    shown = report(from_script(tmp_path / "train.py")).out
    assert [(row[0], row[1], "  ".join(row[4:])) for row in rows_under("Lines", shown)] == [
        ("train.py:2", "50.0%", "y = net(x)  # [red]<b>"),
        ("train.py:3", "33.3%", "y.to('cpu')"),
        ("train.py:7", "16.7%", "pass"),
    ]
    assert "newer than the trace" not in shown


def test_an_edited_file_is_named_and_a_line_that_left_its_function_is_withheld(report, tmp_path):
    found = as_json(report, from_script(tmp_path / "train.py", is_edited=True))
    assert [bool(row["source"]) for row in found["lines"]] == [True, True, False]
    assert found["summary"][-1].endswith("newer than the trace: train.py.")


def test_only_regular_python_files_are_read(tmp_path):
    (tmp_path / "notes.txt").write_text("private\n")
    (tmp_path / "link.py").symlink_to("notes.txt")
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "latin.py").write_bytes(b"# coding: latin-1\r\n\x0cs = '\xe9\x1b'\r\n")
    files = SourceFiles(Builder().tables())
    for name in ("notes.txt", "link.py", "pipe.py", "missing.py", "nul\0.py"):
        assert files.text(str(tmp_path / name), 1) == ""
    assert files.text(str(tmp_path / "latin.py"), 2) == "s = 'é\\x1b'"


def test_a_short_path_tells_its_file_from_the_others():
    paths = ["/a/x/utils.py", "/a/y/utils.py", "/a/y/__init__.py", "/a/train.py", "<stdin>"]
    short = ["x/utils.py", "y/utils.py", "y/__init__.py", "train.py", "<stdin>"]
    assert list(short_paths(paths).values()) == short


def test_a_summary_by_line_keeps_the_end_of_a_long_path():
    b = OriginBuilder()
    b.kernel("k", 2, MS, launch=1, origin=b.origin(f"{'/deep' * 30}/net.py:7:forward"))
    shown = str(b.trace().summary(by="line"))
    assert (shown.count("deep/net.py:7"), "is user" in shown) == (1, False)


def test_a_real_trace_reads_by_step_and_names_no_python_call(cli):
    shown = cli("report", Path(__file__).parents[1] / "formats/data/gpt2_format_1.zip").out
    step = rows_under("Scopes", shown)[0]
    assert (step[0], step[-3], step[-2]) == ("step", "3", "46.3 ms")
    names = [row[0] for row in rows_under("Kernels", shown)]
    assert len(set(names)) == len(names)
    assert not re.search(r"\b(trace|cm)\.\w+\(", shown)
