"""Real NCCL between two ranks on one GPU: sizes, a late rank, and one that skips a collective."""

import inspect
import json
import os
import socket
import subprocess
import sys
import textwrap

import pytest

import cuda_monitor as cm
from cuda_monitor.formats import find_traces
from cuda_monitor.formats.loading import by_process, load_saved
from tests.gpu.checks import run_python

pytestmark = pytest.mark.gpu(once=True, timeout=120)
MEBIBYTE = 1 << 20


def job(fault):
    import os
    import threading
    import time

    rank = int(os.environ["RANK"])
    # NCCL refuses two ranks on one device of one host, so each rank claims a host of its own.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    a, x = torch.ones(2048, 2048, device="cuda"), torch.ones(1 << 18, device="cuda")
    both = torch.empty(2 << 18, device="cuda")
    if fault == "unsaved":
        from cuda_monitor.cli.agent.saver import BatchSaver

        BatchSaver._write = lambda *_: time.sleep(60)
    for step in range(1 if fault in ("sizes", "unsaved") else 50):
        a @ a  # before
        if rank and (fault == "steady" or (fault == "tenth" and step % 10 == 5)):
            time.sleep(0.03 if fault == "steady" else 0.15)
        x.fill_(1)  # after
        if fault == "skip" and step == 12:
            threading.Timer(8, os._exit, [0]).start()
        if not (rank and fault == "skip" and step == 12):
            dist.all_reduce(x)
        dist.all_gather_into_tensor(both, x)
        torch.cuda.synchronize()
    if fault in ("sizes", "unsaved"):
        dist.reduce_scatter_tensor(x, both)
        dist.broadcast(x.half(), 0)
        dist.all_to_all_single(both, both.clone())
        dist.all_reduce(x[:10], group=dist.new_group([0, 1]))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            dist.all_reduce(x[:100])
        graph.replay()
        graph.replay()
        torch.cuda.synchronize()
    if fault == "unsaved":
        time.sleep(3)
        os.kill(os.getpid(), 9)
    os._exit(0)


def run_job(folder, fault, *options):
    """Returns the script's lines."""
    pytest.importorskip("torch")
    source = f"{textwrap.dedent(inspect.getsource(job))}\njob({fault!r})\n"
    (folder / "job.py").write_text(source)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    shared = dict(os.environ, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    command = [sys.executable, "-m", "cuda_monitor", "run", "-q", *options, "job.py"]
    ranks = [subprocess.Popen(command, cwd=folder, env=shared | {"RANK": n}) for n in "01"]
    assert [rank.wait(90) for rank in ranks] == [-9 if fault == "unsaved" else 0] * 2
    return source.splitlines()


def report(folder, *options):
    return run_python("-m", "cuda_monitor", "report", folder, *options).stdout


@pytest.mark.parametrize("fault", ["sizes", "unsaved"])
def test_sizes_and_groups_are_exact(tmp_path, fault):
    run_job(tmp_path, fault, "--append", "-o", "job")
    traces = [cm.Trace(load_saved(each)) for each in by_process(find_traces(tmp_path / "job"))]
    first, second = (trace.collectives(traces) for trace in traces)
    expected = [
        ("all_reduce", MEBIBYTE),
        ("all_gather", 2 * MEBIBYTE),
        ("reduce_scatter", 2 * MEBIBYTE),
        ("broadcast", MEBIBYTE // 2),
        ("all_to_all", 2 * MEBIBYTE),
        ("all_reduce", 40),
        *[("all_reduce", 400)] * 2,
    ]
    for found in (first, second):
        assert found[["operation", "bytes"]].tolist() == expected
        assert set(found["group_size"]) == {2}
    groups = first["group"].tolist()
    assert groups == second["group"].tolist()
    assert all(groups)
    assert [groups.index(name) for name in groups] == [0, 0, 0, 0, 0, 5, 0, 0]
    assert not [path for path in traces[0].scopes(traces[0].kernels) if "ncclComm" in path]
    assert [trace.info.world_size for trace in traces] == [2, 2]


@pytest.mark.gpu(exclusive=True)
@pytest.mark.parametrize("fault", ["steady", "tenth"])
def test_a_late_rank_is_named_with_its_line(tmp_path, fault):
    lines = run_job(tmp_path, fault, "--append", "-o", "job")
    text = report(tmp_path / "job")
    print(text.partition("\n\n")[0])
    stragglers = json.loads(report(tmp_path / "job", "--format", "json"))["stragglers"]
    assert [straggler["rank"] for straggler in stragglers] == [1]
    assert f"job.py:{lines.index('        x.fill_(1)  # after') + 1}" in text


def test_a_rank_that_skips_a_collective_is_named_from_the_dumps(tmp_path):
    run_job(tmp_path, "skip", "--dump-dir", "dumps", "--hang-timeout", "2")
    print(report(tmp_path / "dumps").partition("\n\n")[0])
    hangs = json.loads(report(tmp_path / "dumps", "--format", "json"))["hangs"]
    assert [absentee["rank"] for hang in hangs for absentee in hang["absent"]] == [1]
