"""The traces of one process are read as one, at any size."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor import formats
from cuda_monitor.formats import loading
from cuda_monitor.formats.importers.merging import join_cycles
from cuda_monitor.formats.saved import joining, parts, pieces, reading
from cuda_monitor.tables.container import with_columns
from tests.cli.support import MS
from tests.cli.test_large_traces import STEPS, tangled
from tests.synthetic import T0, Builder
from tests.synthetic_origins import OriginBuilder

SPAN = (STEPS + 4) * MS
TIMES = {"start", "end", "timestamp"}


def of_process(tables, start, end):
    return replace(tables, info=replace(tables.info, host="host", start=start, end=end))


def going_on():
    """Cut as batches are, so that a launch is in one trace and its kernel in the next."""
    whole, edges = tangled(), [T0, T0 + 2 * MS, T0 + 17 * MS, T0 + SPAN]
    for start, end in pairwise(edges):
        arrays = {}
        for table, rows in whole.arrays.items():
            times = rows["end" if "end" in rows.dtype.names else "timestamp"]
            arrays[table] = rows[(times >= start) & (times < end)]
        yield of_process(replace(whole, arrays=arrays), start, end)


def starting_anew():
    """As after `exec`: the same ids again, a pause between, and a column less."""
    for number in range(3):
        whole, shift = tangled(seed=number, slower=1 + number / 10), number * (SPAN + 50 * MS)
        arrays = {table: rows.copy() for table, rows in whole.arrays.items()}
        for rows in arrays.values():
            for name in TIMES.intersection(rows.dtype.names):
                rows[name] += shift
        arrays["tensors"]["address"] += 100 * number
        arrays["tensors"]["allocated_bytes"] *= 1 + number
        names = set(arrays["kernels"].dtype.names) - {"context_id" * number}
        arrays["kernels"] = with_columns("kernels", arrays["kernels"], names)
        yield of_process(replace(whole, arrays=arrays), T0 + shift, T0 + shift + SPAN)


def save_job(traces, folder, rank=0):
    """The order of the names is not that of time."""
    for number, tables in enumerate(reversed(traces), 1):
        name = f"rank{rank}-host-{50 + rank}" + f"-{number}" * (number > 1)
        info = replace(tables.info, rank=rank, pid=50 + rank)
        formats.save(replace(tables, info=info), folder / name)


@pytest.fixture(params=[going_on, starting_anew])
def traces(request, tmp_path, monkeypatch):
    """They are saved as `job`, and joined in memory as `expected`."""
    monkeypatch.setattr(parts, "GROUP_ROWS", 40)
    monkeypatch.setattr(joining, "_MOST_IDS", 60)
    save_job(traces := list(request.param()), tmp_path / "job")
    apart = [formats.load(path) for path in formats.find_traces(tmp_path / "job")]
    formats.save(join_cycles(apart[::-1]), tmp_path / "expected")
    return traces


def in_pieces(monkeypatch):
    monkeypatch.setattr(loading, "WHOLE_BYTES", 0)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 12_000)
    monkeypatch.setattr(reading, "read", None)


def report(cli, path, *options):
    outcome = cli("report", path, "--format", "json", "--workers", 1, *options)
    assert (outcome.code, outcome.err) == (0, "")
    return json.loads(outcome.out.replace(f'"{path}', '"'))


@pytest.mark.parametrize("options", [(), ("--whole", "--rank", 0), ("--scope", "forward")], ids=str)
def test_the_report_is_that_of_them_all(cli, traces, monkeypatch, options):
    expected = report(cli, "expected", *options)
    assert expected["kernels"] and report(cli, "job", *options) == expected
    in_pieces(monkeypatch)
    assert report(cli, "job", *options) == expected


def test_workers_read_them_and_an_export_holds_them_all(cli, traces, monkeypatch):
    expected, whole = report(cli, "expected", "--whole"), cm.load("expected")
    with monkeypatch.context() as patch:
        in_pieces(patch)
        assert report(cli, "job", "--whole", "--workers", 2) == expected
        assert cli("export", "job", "all.zip").code == cli("export", "job", "all.pftrace").code == 0
    assert report(cli, "all.zip", "--whole") == expected
    for trace in cm.load("all.zip"), cm.load("job"):
        assert len(trace.kernels) == sum(len(each["kernels"]) for each in traces)
        assert trace.memory_peak().tolist() == whole.memory_peak().tolist()
        assert trace.scopes(trace.kernels).tolist() == whole.scopes(whole.kernels).tolist()


def test_a_time_and_a_kind_can_be_loaded(traces, tmp_path):
    window = {"start": traces[-1].info.start + MS, "end": traces[-1].info.start + 5 * MS}
    expected, found = (cm.load(tmp_path / name, **window) for name in ("expected", "job"))
    assert len(found.kernels)
    assert found.scopes(found.kernels).tolist() == expected.scopes(expected.kernels).tolist()
    assert set(cm.load(tmp_path / "job", kinds=["memcpys"])._tables.arrays) == {"memcpys"}


def test_large_ranks_are_joined_too(cli, traces, tmp_path, monkeypatch):
    save_job(traces, tmp_path / "job", rank=1)
    expected = report(cli, "job")
    in_pieces(monkeypatch)
    assert report(cli, "job") == expected
    assert "cycles" not in cli("report", "job", "--workers", 1).out


def test_damage_names_its_trace_and_spares_the_others(traces, tmp_path):
    (part,) = (tmp_path / "job/rank0-host-50-2/kernels").iterdir()
    part.write_bytes(b"")
    with pytest.warns(cm.MonitorWarning, match="rank0-host-50-2: kernels/part.* is damaged"):
        trace = cm.load(tmp_path / "job")
    sizes = [len(each["kernels"]) for each in traces]
    assert (len(trace.kernels), trace.health.unknown) == (sizes[0] + sizes[2], sizes[1])


def test_the_nvtx_ranges_of_many_programs_stay_apart(tmp_path):
    def program(start):
        builder = Builder(pid=50)
        builder.scope("nvtx", start + 1, start + 50)
        builder.kernel("work", start + 20, start + 30, launch=start + 10)
        tables = builder.tables()
        tables["ranges"]["id"] += np.uint64(1 << 62)
        return of_process(tables, T0 + start, T0 + start + 60)

    save_job([program(start) for start in range(0, 800, 100)], tmp_path / "job")
    trace = cm.load(tmp_path / "job")
    assert len(set(trace.ranges.id)) == len(set(trace.kernels.correlation_id)) == 8


def test_ids_do_not_depend_on_the_kinds_that_are_loaded(traces, tmp_path):
    alone, whole = cm.load(tmp_path / "job", kinds=["kernels"]), cm.load(tmp_path / "expected")
    assert alone.kernels.correlation_id.tolist() == whole.kernels.correlation_id.tolist()


def test_a_tensor_lives_on_through_a_trace_without_any(tmp_path):
    def part(start, *tensor):
        builder = OriginBuilder(pid=50)
        builder.kernel("work", start + 20, start + 30)
        if tensor:
            builder.tensor(start + 10, *tensor, builder.origin("/net.py:1:forward"))
        return of_process(builder.tables(), T0 + start, T0 + start + 100)

    save_job([part(0, 1, 100, 100), part(100), part(200, 2, 30, 130)], tmp_path / "job")
    assert cm.load(tmp_path / "job").memory_peak()[["bytes", "count"]].tolist() == [(130, 2)]
