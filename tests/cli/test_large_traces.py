"""A trace that is read in pieces gives the answers that it gives in memory."""

import gc
import io
import json
import re
import sys
import tempfile
import tracemalloc
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import cuda_monitor as cm
from cuda_monitor import formats
from cuda_monitor.analysis.critical_path import sampling
from cuda_monitor.analysis.focus import focus
from cuda_monitor.analysis.pieces import as_pieces, seams, tally
from cuda_monitor.cli.commands import run
from cuda_monitor.cli.output import WRITERS
from cuda_monitor.display.report.trace import of_trace
from cuda_monitor.formats import headroom, loading
from cuda_monitor.formats.importers.chrome import spilled, windows
from cuda_monitor.formats.saved import parts, pieces, storage
from cuda_monitor.formats.saved.streaming import TraceWriter
from cuda_monitor.formats.saved.survey import Survey
from cuda_monitor.tables import Device, schema
from tests.cli.support import MS, US, execute, save_job, simulate
from tests.formats import samples
from tests.formats.test_timelines import view_json, view_perfetto
from tests.synthetic import MAIN, T0
from tests.synthetic_origins import OriginBuilder

STEPS = 24


@cache
def tangled(seed=0, marked=True, slower=1.0):
    """Steps whose work overlaps on two devices, and runs more than a step after its launch."""
    random, b = np.random.default_rng(seed), OriginBuilder(pid=50)
    origins = [b.origin(f"/src/net.py:{10 + n}:forward", module=f"layers.{n}") for n in range(3)]
    b.scope("run", 1, (STEPS + 3) * MS)
    for step in range(STEPS):
        host, gpu = step * MS + 10 * US, (step + 1) * MS + 300 * US
        if marked:
            b.scope(f"step#{step}", host, host + 900 * US)
            b.scope("forward", host + 5 * US, host + 400 * US)
        b.memcpy(gpu, gpu + 20 * US, launch=host + US, bytes=int(random.integers(1, 3)) << 20)
        for n, origin in enumerate(origins * 2):
            launch, start = host + (10 + 100 * n) * US, gpu + (30 + 140 * n) * US
            end = start + int(random.uniform(100, 130) * US * (slower if n == 1 else 1))
            shapes = {"name_id": f"aten::op{n}", "inputs_id": f"float32[{n}]", "thread_id": MAIN}
            b.add("operators", start=launch - US, end=launch + US, **shapes)
            b.kernel(f"kernel_{n % 4}", start, end, launch=launch, origin=origin)
        side = {"launch": host + 700 * US, "stream_id": 8, "device_id": step % 2}
        b.kernel("ncclDevKernel_AllReduce", gpu + 200 * US, gpu + 1300 * US, **side)
        replay = {"correlation_id": b.call("cudaGraphLaunch", host + 800 * US, host + 810 * US)}
        for node in range(3):
            start = gpu + (100 + 300 * node) * US
            ids = {"graph_id": 1, "graph_node_id": node + 1, "stream_id": 9, **replay}
            b.kernel("node", start, start + 350 * US, **ids)
        b.tensor(host, 1000 + step, 64, 64 * min(step + 1, 18 + step % 2), origins[step % 3])
        if step >= 17:
            b.tensor(host + US, 1000 + step - 17, -64, 64 * 17)
        b.add("memory", timestamp=host, address=step, bytes=256, operation_type="allocation")
    return b.tables()


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves tables in small row groups."""
    monkeypatch.setattr(parts, "GROUP_ROWS", 40)

    def save(tables, name="trace"):
        formats.save(tables, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def both_ways(cli, monkeypatch):
    """Runs a command in memory and then in pieces. `{}` in an argument tells the two apart."""

    def run(*arguments, piece_bytes=12_000, workers=("--workers", 1)):
        whole = cli(*(str(each).format("whole") for each in arguments), "--workers", 1)
        with monkeypatch.context() as patch:
            patch.setattr(loading, "WHOLE_BYTES", 0)
            patch.setattr(pieces, "PIECE_BYTES", piece_bytes)
            assert len(formats.open_large(formats.find_traces(arguments[1])[0]).cuts) > 1
            cut = cli(*(str(each).format("cut") for each in arguments), *workers)
        assert cut.code == whole.code, cut.err
        return whole, cut

    return run


@pytest.mark.parametrize(
    ("marked", "options"),
    [
        (True, []),
        (False, []),
        (True, ["--whole"]),
        (True, ["--scope", "forward"]),
        (True, ["--scope", "step"]),
        (False, ["--start", "7ms", "--end", "21ms"]),
    ],
    ids=str,
)
def test_the_report_is_the_same(both_ways, saved, marked, options):
    outcomes = both_ways("report", saved(tangled(marked=marked)), "--format", "json", *options)
    whole, cut = (json.loads(outcome.out) for outcome in outcomes)
    assert all(whole[name] for name in ("kernels", "modules", "shapes", "scope_tree", "devices"))
    assert bool(whole["steps"]["count"]) != (options == ["--whole"])
    assert cut == whole


@cache
def two_models():
    """Two threads take turns at one autograd worker, and some of the work has no launch call."""
    random = np.random.default_rng(0)
    b = OriginBuilder(pid=50, worker_threads=frozenset({300, 301}))
    for step in range(STEPS):
        host, thread = step * 3 * MS + 10 * US, (MAIN, 200)[step % 3 == 2]
        b.scope("step", host, host + 2900 * US, thread)
        b.scope(f"model{thread}", host + US, host + 2800 * US, thread)
        for n in range(30):
            launch = host + (10 + 40 * n + 300 * (n >= 12)) * US
            start = host + 2 * MS + 90 * n * US
            end = start + int(random.uniform(20, 80) * US)
            own = {"launch": launch, "thread": thread if n < 12 else 300 + step % 2}
            if n % 5 == 4 or (step == 0 and n < 7):
                (b.memset(start, end) if n == 9 else b.kernel("unheard", start, end))
            else:
                b.kernel(f"simt_sgemm_{n}", start, end, **own)
        b.call("cudaStreamSynchronize", host + 2000 * US, host + 2700 * US, thread)
    return b.tables()


@example(cuts={2_200, 19_600, 40_600}, has_threads=True, part={})
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(
    cuts=st.sets(st.integers(1, 75_000), min_size=1, max_size=6),
    has_threads=st.booleans(),
    part=st.sampled_from([{}, {"whole": True}, {"start": 7 * MS}]),
)
def test_the_report_does_not_depend_on_the_cuts(tmp_path, monkeypatch, cuts, has_threads, part):
    monkeypatch.setattr(parts, "GROUP_ROWS", 100)
    monkeypatch.setattr(seams, "MARGIN_ROWS", 120)
    monkeypatch.setattr(sampling, "BLOCK_ROWS", 20)
    monkeypatch.setattr(sampling, "_MOST_ROWS", 200)
    tables = two_models() if has_threads else tangled(marked=False)
    if not (path := tmp_path / str(has_threads)).exists():
        formats.save(tables, path)
    with storage.open_storage(path) as stored:
        times = sorted(T0 + cut * US // (1 if has_threads else 3) for cut in cuts)
        cut = pieces.SavedPieces(Survey.of(stored), times)
    texts = []
    for trace in (tables, cut):
        report = of_trace(as_pieces(trace), "", focus(trace, **part))
        WRITERS["json"](report, text := io.StringIO(), None)
        texts.append(json.loads(text.getvalue()))
    assert texts[1] == texts[0]
    assert not has_threads or "a sample" in texts[0]["advice"][0]["evidence"]


def calls_of_several_kernels(how):
    """Two threads' operators, which overlap on the host and take turns on the GPU."""
    b = OriginBuilder(devices=(Device(0, "NVIDIA H100 80GB HBM3", 132, 80 << 30, "9.0"),))
    image, weight = "float16[64, 64, 56, 56]", "float16[64, 64, 3, 3]"
    operators = [
        ("aten::convolution_backward", f"{image}, {image}, {weight}", "dgrad nchwToNhwc wgrad"),
        ("aten::mm", "float16[4096, 4096], float16[4096, 4096]", "gemm gemm_tail splitKreduce"),
        ("aten::_cudnn_attention_forward", f"{image}, {image}, {image}", "fmha a splitkv_combine"),
    ]
    for number in range(9):
        name, inputs, kernels = operators[number % 3]
        origin = b.origin("/src/net.py:1:forward", operator=name, inputs=inputs)
        for turn, thread in enumerate((MAIN, 200)):
            host = (1 + 20 * number + turn) * US
            shapes = {"name_id": name, "inputs_id": inputs, "thread_id": thread}
            b.add("operators", start=host, end=host + 18 * US, **shapes)
            for n, kernel in enumerate(kernels.split()):
                start = (1 + 6 * number + 2 * n + turn) * MS
                own = {"launch": host + (1 + 5 * n) * US, "thread": thread, "origin": origin}
                own["stream_id"] = 7 + n * (how == "on several streams")
                if how == "replayed":
                    own |= {"graph_id": 1, "graph_node_id": (node := 1 + 3 * number + n)}
                    b.add("graph_nodes", graph_node_id=node, since=0, origin_id=origin)
                # Alone, the first kernel is too quick for the FLOPs of its call.
                b.kernel(kernel, start, start + (900 if n else 5) * US, **own)
    return b.tables()


@pytest.mark.parametrize("how", ["on one stream", "on several streams", "replayed"])
def test_a_call_that_a_cut_splits_has_its_flops_counted_once(saved, how):
    def sentence(trace):
        lines = of_trace(as_pieces(trace), "", focus(trace, whole=True)).lines
        (found,) = (line for line in lines if "FLOP/s" in line)
        return found

    tables = calls_of_several_kernels(how)
    whole, between_kernels = sentence(tables), range(T0 + 2 * MS - US, T0 + 54 * MS, MS)
    with storage.open_storage(saved(tables)) as stored:
        survey = Survey.of(stored)
        for every in (1, 5, 23):
            assert sentence(pieces.SavedPieces(survey, between_kernels[::every])) == whole


def test_workers_read_a_zip_without_unpacking_it(both_ways, saved, monkeypatch):
    monkeypatch.setattr(storage, "_READ_WHOLE_BYTES", 0)
    whole, cut = both_ways("report", saved(tangled(), "trace.zip"), workers=("--workers", 2))
    assert cut.out == whole.out and "steady steps" in cut.out


def test_a_dask_cluster_reads_the_pieces(both_ways, saved):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(n_workers=1, protocol="tcp", **options) as cluster:
        on_dask = "--scheduler", cluster.scheduler_address
        whole, cut = both_ways("report", saved(tangled()), "--section", "lines", workers=on_dask)
        assert cluster.workers[0].state.executed_count > 4
    assert cut.out == whole.out and "net.py:10" in cut.out


def test_an_unknown_scope_is_named(both_ways, saved):
    for outcome in both_ways("report", saved(tangled()), "--scope", "forwards"):
        outcome.assert_mistake("forwards", "'forward'")


@pytest.mark.parametrize(
    "options",
    [[], ["--whole"], ["--by", "scope"], ["--by", "line"], ["--by", "operator"]],
    ids=str,
)
def test_the_diff_is_the_same(both_ways, saved, options):
    before, after = saved(tangled()), saved(tangled(seed=1, slower=3.0), "after")
    whole, cut = both_ways("diff", before, after, "--format", "json", *options)
    assert json.loads(whole.out)["changes"]
    assert json.loads(cut.out) == json.loads(whole.out)


@pytest.mark.parametrize("name", ["csv", "folded", "pb.gz"])
def test_tables_and_profiles_have_the_same_bytes(both_ways, saved, tmp_path, name):
    assert both_ways("export", saved(tangled()), f"{{}}.{name}")[1].code == 0
    assert (tmp_path / f"cut.{name}").read_bytes() == (tmp_path / f"whole.{name}").read_bytes()


@pytest.mark.parametrize(("name", "view"), [("json", view_json), ("pftrace", view_perfetto)])
def test_timelines_show_the_same(both_ways, saved, tmp_path, name, view):
    both_ways("export", saved(tangled()), f"{{}}.{name}", piece_bytes=3_000)
    whole, cut = (view(tmp_path / f"{way}.{name}") for way in ("whole", "cut"))

    def slices(view):
        set_only = ({key: value for key, value in s.args.items() if value} for s in view.slices)
        return [
            (s.start, s.end, s.track, s.name, args)
            for s, args in zip(view.slices, set_only, strict=True)
        ]

    assert slices(cut) == slices(whole)
    assert cut.arrows == whole.arrows and len(whole.arrows) == 9 * STEPS
    assert cut.counters == whole.counters and len(whole.counters) == 3


def test_a_zip_holds_the_whole_trace(both_ways, saved, tmp_path):
    both_ways("export", saved(tangled()), "{}.zip")
    samples.assert_same(formats.load(tmp_path / "cut.zip"), tangled())
    assert zipfile.ZipFile(tmp_path / "cut.zip").testzip() is None


def test_the_page_draws_a_stretch_and_says_so(both_ways, saved, tmp_path):
    both_ways("export", saved(tangled()), "{}.html")
    whole, cut = ((tmp_path / f"{way}.html").read_text() for way in ("whole", "cut"))
    assert "too large to draw" in cut and "too large to draw" not in whole
    assert (
        cut.partition('<section id="flame"')[2] == whole.partition('<section id="flame"')[2] != ""
    )


@pytest.mark.parametrize("cause", ["gpu", "host"])
def test_a_job_of_large_ranks_is_the_same(both_ways, saved, tmp_path, monkeypatch, cause):
    monkeypatch.setattr(seams, "MARGIN_ROWS", 10)
    job = save_job(tmp_path / "job", simulate(3, nccl=True, **{cause: {1: 3 * MS}}))
    whole, cut = both_ways("report", job, "--format", "json", piece_bytes=2_000)
    assert [straggler["rank"] for straggler in json.loads(cut.out)["stragglers"]] == [1]
    assert json.loads(cut.out) == json.loads(whole.out)
    whole, cut = both_ways("report", job, "--rank", 2, "--section", "kernels", piece_bytes=2_000)
    assert cut.out == whole.out


def profiled_steps(has_arrows):
    """Graph replays without ids, and backward work that is linked to a much earlier stack."""
    events = []

    def span(cat, name, ts, dur, pid=1, tid=1, **args):
        place = {"pid": pid, "tid": tid, "ts": 1000 + ts, "dur": dur}
        events.append({"ph": "X", "cat": cat, "name": name, **place, "args": args})

    def launch(call, names, ts, tid=1):
        span("cuda_runtime", call, ts, 2, tid=tid, correlation=(number := len(events)))
        for n, name in enumerate(names):
            span("kernel", name, ts + 300 + 9 * n, 8, 0, 7, correlation=number, stream=7, device=0)

    span("python_function", "train.py(70): main", 0, 20_000)
    span("python_function", "torch/autograd/profiler.py(1): _start_trace", 1, 2)
    for step in range(1, 9):
        span("user_annotation", f"ProfilerStep#{step}", began := 1000 * step, 990)
        for layer in range(6):
            ts, back = began + 10 + 50 * layer, began + 800 - 50 * layer
            span("python_function", f"nn.Module: Linear_{layer}", ts, 40)
            span("python_function", "nn.Module: Shared_0", ts + 3, 10)
            if layer:
                span("python_function", f"net.py({layer}): forward", ts + 1, 38)
            number = {"Sequence number": 10 * step + layer}
            span("cpu_op", "aten::mm", ts + 2, 30, **number)
            launch("cudaLaunchKernel", ["gemm"], ts + 5)
            node = "autograd::engine::evaluate_function: MmBackward0"
            span("cpu_op", node, back, 30, tid=2, **number)
            launch("cudaLaunchKernel", ["gemm_backward"], back + 5, tid=2)
            for phase, tid, time in (("s", 1, ts + 2), ("f", 2, back + 1)) * has_arrows:
                link = {"cat": "fwdbwd", "id": 10 * step + layer, "pid": 1, "tid": tid}
                events.append({"ph": phase, **link, "ts": 1000 + time})
        launch("cudaGraphLaunch", ["a", "b", "c"][: 2 + step % 2], began + 900)
    span("kernel", "unheard", 9500, 8, 0, 7, correlation=10**6, stream=7, device=0)
    span("kernel", "unfinished", 9600, -1, 0, 7, correlation=10**6 + 1, stream=7, device=0)
    span("xpu_op", "unread", 9700, 8, 3, 3)
    return {"distributedInfo": {"rank": 3}, "traceEvents": events}


@pytest.mark.parametrize("has_arrows", [True, False])
def test_a_large_json_file_is_converted_in_windows(both_ways, tmp_path, monkeypatch, has_arrows):
    (path := tmp_path / "profile.json").write_text(json.dumps(profiled_steps(has_arrows)))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(loading, "WHOLE_TEXT_BYTES", 0)
    monkeypatch.setattr(windows, "WINDOW_BYTES", 1_200)
    monkeypatch.setattr(windows, "_SAMPLES", 16)
    monkeypatch.setattr(spilled, "CHUNK_ROWS", 16)
    whole, cut = both_ways("report", path, "--rank", 3, "--format", "json", piece_bytes=6_000)
    assert json.loads(cut.out) == json.loads(whole.out)
    assert all(row["backward_ns"] for row in json.loads(cut.out)["lines"] if row["line"])

    loaded = cm.load(path)._tables
    monkeypatch.setattr(loading, "WHOLE_BYTES", 0)
    gathered = formats.open_large(path).gather()
    for column in ("graph_id", "graph_node_id"):
        assert gathered["kernels"][column].tolist() == loaded["kernels"][column].tolist()
    assert len(gathered.context["origins"]) == len(loaded.context["origins"])
    gc.collect()
    assert not list(scratch.iterdir())

    monkeypatch.setattr(headroom, "own_bytes", lambda: 1_000)
    with pytest.raises(cm.UnavailableError, match=r"cannot be loaded into .* exported \.zip"):
        cm.load(path)


def test_a_damaged_page_is_reported_and_the_rest_is_read(both_ways, saved):
    path = saved(tangled())
    part = path / "kernels" / parts.name(0, 0)
    column = parts.open_part(part).metadata.row_group(2).column(0)
    data = bytearray(part.read_bytes())
    data[column.data_page_offset + column.total_compressed_size - 2] ^= 0xFF
    part.write_bytes(data)
    outcomes = both_ways("report", path, "--format", "json", "--section", "kernels", "--whole")
    whole, cut = (json.loads(outcome.out) for outcome in outcomes)
    assert cut["health"] == whole["health"] and cut["health"]["unknown"] == 40
    assert cut["kernels"] == whole["kernels"]


def test_a_trace_that_grows_is_read_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "WHOLE_BYTES", 0)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4_000)
    writer = TraceWriter(tmp_path / "trace")
    for first in (0, 100, 200):
        writer.write(samples.kernels(100, first))
    trace = formats.open_large(tmp_path / "trace")
    writer.write(samples.kernels(100, 300))
    writer.close()  # This merges the parts that were surveyed, and deletes them.
    assert trace.cuts and len(trace.gather()["kernels"]) == 300
    assert trace.outline.health.ok


def long_trace(count):
    rows = np.zeros(count, schema.dtype("kernels"))
    rows["start"] = T0 + np.arange(count) * 10 * US
    rows["end"], rows["name_id"] = rows["start"] + 5 * US + np.arange(count) % 7, 1
    return replace(samples.kernels(1), arrays={"kernels": rows})


@pytest.mark.parametrize(
    "command", ["report {0} --whole --section kernels", "export {0} {0}.pftrace"]
)
def test_memory_does_not_grow_with_the_rows(cli, tmp_path, monkeypatch, command):
    monkeypatch.setattr(loading, "WHOLE_BYTES", 0)
    monkeypatch.setattr(parts, "GROUP_ROWS", 5_000)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 800_000)
    monkeypatch.setattr("cuda_monitor.analysis.steps.repetition._SAMPLE_SIZES", (5_000,))
    peaks = []
    for count in (20_000, 30_000, 120_000):  # The first run imports what the command needs.
        formats.save(long_trace(count), tmp_path / f"t{count}")
        if count > 20_000:
            tracemalloc.start()
        assert cli(*command.format(f"t{count}").split(), "--workers", 1).code == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 40 * 90_000  # A row alone takes 80 bytes.


def test_percentiles_are_exact_and_then_bounded_however_they_are_added(monkeypatch):
    random = np.random.default_rng(0)
    groups, durations = random.integers(0, 3, 6_000), random.lognormal(12, 1, 6_000).astype(int)
    exact = [np.quantile(durations[groups == group], 0.99) for group in range(3)]

    def p99(batches):
        merged = tally.DurationTally()
        for own in np.array_split(random.permutation(6_000), batches):
            part = tally.DurationTally()
            part.add(groups[own], durations[own])
            merged.add_tally(part, np.arange(3))
        return merged.quantile(0.99, 3).tolist()

    assert p99(5) == pytest.approx(exact, rel=1e-12)
    monkeypatch.setattr(tally, "MOST_ENTRIES", 100)
    assert p99(1) == p99(7) != pytest.approx(exact, rel=1e-12)
    assert p99(7) == pytest.approx(exact, rel=0.004)


@pytest.mark.parametrize("claimed", [0, 10**15])
def test_what_cannot_fit_is_refused_by_the_size_of_its_parts(tmp_path, monkeypatch, claimed):
    monkeypatch.setattr(parts, "GROUP_ROWS", 20_000)
    formats.save(long_trace(300_000), path := tmp_path / "job" / "trace")
    manifest = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(manifest | {"rows": {"kernels": claimed}}))
    monkeypatch.setattr(headroom, "own_bytes", lambda: 20_000_000)
    with pytest.raises(cm.UnavailableError, match=r"takes 24\.0 MB .* 20\.0 MB is free") as error:
        cm.load(path)
    start, length = map(int, re.search(r"end=(\d+) \+ ([\d_]+)", str(error.value)).groups())
    with pytest.warns(cm.MonitorWarning) if claimed else nullcontext():
        assert 0 < len(cm.load(path, start=start, end=start + length).kernels) < 300_000

    assert run._is_small({path})
    monkeypatch.setattr(run, "_MAX_REPORTED_BYTES", 20_000_000)
    assert not run._is_small({path})


def test_a_limit_on_memory_is_seen():
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30));"
        "from cuda_monitor.formats import headroom; print(headroom.own_bytes())"
    )
    assert 0 < int(execute(sys.executable, "-c", code).stdout) < 1 << 30
