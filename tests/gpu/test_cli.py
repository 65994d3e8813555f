"""`cuda-monitor run` on unmodified programs."""

import json
import socket
import sys
import textwrap

import pytest

import cuda_monitor as cm
from cuda_monitor.formats import find_traces
from tests.gpu.checks import by_scope, counts, run_python


def run(tmp_path, source, *arguments, options=(), launcher=(), status=0):
    """Run a script. Returns the finished process, and the traces that it left."""
    script, job = tmp_path / "program.py", tmp_path / "job"
    script.write_text(textwrap.dedent(source))
    command = ["-m", "cuda_monitor", "run", "-o", job, *options, *launcher, script, *arguments]
    done = run_python(*command, status=status, timeout=150)
    if not job.exists():
        pytest.fail(f"no trace:\n{done.stdout}\n{done.stderr}")
    traces = [cm.load(path) for path in find_traces(job)]
    for trace in traces:
        assert trace.info.finished, done.stderr
        assert not (trace.health.dropped or trace.health.incomplete), (trace.health, done.stderr)
    return done, traces


def launches(trace, word):
    return sum(count for name, count in counts(trace).items() if word in name)


@pytest.mark.gpu(timeout=180)
def test_a_torch_script_with_dataloader_workers(tmp_path):
    source = """
        import sys, torch

        loader = torch.utils.data.DataLoader(
            torch.ones(80, 16), batch_size=8, num_workers=2, pin_memory=True
        )
        torch.cuda.nvtx.range_push("training")  # Before CUDA is initialised.
        total = torch.zeros((), device="cuda")
        for epoch in range(2):
            for batch in loader:
                total += batch.cuda(non_blocking=True).erf().sign().sum()
        torch.cuda.nvtx.range_pop()
        print(int(total))
        sys.exit(3)
    """
    done, traces = run(tmp_path, source, status=3)
    assert done.stdout == "2560\n"
    assert len(traces) == 1, done.stderr
    assert launches(traces[0], "erf") == 20, counts(traces[0])
    assert by_scope(traces[0]).get("training") == len(traces[0].kernels), done.stderr
    assert "Kernels" in done.stderr


@pytest.mark.gpu(timeout=180)
def test_a_jax_script(tmp_path):
    source = """
        import os

        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax, jax.numpy as jnp

        step = jax.jit(lambda x: x + 1)
        x = jnp.zeros(1024)
        for _ in range(37):
            x = step(x)
        print(int(x[0]), jax.default_backend())
    """
    done, (trace,) = run(tmp_path, source)
    assert done.stdout == "37 gpu\n"
    assert 37 in counts(trace).values(), counts(trace)


GLOO_JOB = """
    import sys, time, torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    slow = dist.get_rank() == 1
    x, gradient = torch.ones(2048, 2048, device="cuda"), torch.ones(1024, device="cuda")
    torch.cuda.synchronize()
    dist.barrier()
    for step in range(30):
        if slow and sys.argv[1] == "host":
            time.sleep(0.03)
        for _ in range(60 if slow and sys.argv[1] == "gpu" else 4):
            y = x @ x
        dist.all_reduce(gradient)
        gradient.div_(2)
    torch.cuda.synchronize()
    dist.destroy_process_group()
"""


@pytest.mark.gpu(once=True, exclusive=True, timeout=180)
@pytest.mark.parametrize("cause", ["host", "gpu"])
def test_the_slow_rank_of_a_torchrun_job_is_named(tmp_path, monkeypatch, cause):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done, traces = run(tmp_path, GLOO_JOB, cause, launcher=launcher)
    assert [trace.info.rank for trace in traces] == [0, 1], done.stderr
    assert "Straggler: rank 1" in done.stderr, done.stderr
    report = run_python("-m", "cuda_monitor", "report", tmp_path / "job", "--format=json").stdout
    named = json.loads(report)["stragglers"]
    assert [(found["rank"], found["cause"]) for found in named] == [(1, cause)], done.stderr
    print(next(line for line in done.stderr.splitlines() if "Straggler" in line))


WORK = {
    "cupy": (
        "import cupy",
        "[cupy.ElementwiseKernel('int8 x', 'int8 y', 'y = x', 'erf_like')(cupy.empty(8, 'int8'))"
        " for _ in range(count)]",
    ),
    "bindings": ("from tests.gpu.workloads import Gpu", "Gpu().launch('erf', count=count)"),
    "torch": ("import torch", "[torch.ones(8, device='cuda').erf().cpu() for _ in range(count)]"),
}


@pytest.mark.gpu(once=True, timeout=180)
@pytest.mark.parametrize(
    ("library", "method"),
    [("bindings", "spawn"), ("bindings", "forkserver"), *((library, "fork") for library in WORK)],
)
def test_children_that_are_the_first_to_use_cuda(tmp_path, library, method):
    imports, work = WORK[library]
    source = f"""
        import multiprocessing
        from cuda_monitor import scope
        {imports}

        @scope('work')
        def work(count):
            if count:
                {work}

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            children = [context.Process(target=work, args=[count]) for count in (0, 3, 5)]
            for child in children:
                child.start()
            for child in children:
                child.join()
            print([child.exitcode for child in children])
    """
    done, traces = run(tmp_path, source)
    assert done.stdout == "[0, 0, 0]\n", done.stderr
    assert sorted(launches(trace, "erf") for trace in traces) == [3, 5], done.stderr
    assert all(by_scope(trace).get("work") == len(trace.kernels) for trace in traces)


@pytest.mark.gpu(once=True)
def test_a_child_forked_from_a_recording_parent_runs_on_and_says_so(tmp_path):
    source = """
        import os, sys
        from tests.gpu.workloads import Gpu

        if not os.fork():
            gpu = Gpu()
            gpu.launch("child", count=3)
            os._exit(gpu.count())
        status = os.waitstatus_to_exitcode(os.wait()[1])
        Gpu().launch("parent")
        sys.exit(status)
    """
    done, traces = run(tmp_path, source, options=["--eager"], status=3)
    assert [counts(trace) for trace in traces] == [{"parent": 1}]
    assert "is not recorded" in done.stderr, done.stderr


@pytest.mark.gpu
def test_recording_from_the_start_does_not_initialise_cuda(tmp_path):
    source = """
        from cuda.bindings import driver
        from tests.gpu.workloads import Gpu

        print(driver.cuDeviceGetCount()[0].name)
        Gpu().launch()
    """
    done, (trace,) = run(tmp_path, source, options=["--eager"])
    assert done.stdout == "CUDA_ERROR_NOT_INITIALIZED\n"
    assert counts(trace) == {"tiny": 1}
