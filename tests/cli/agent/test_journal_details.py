"""A journal's trace tells as much as one that the agent saves, however many rows it has."""

import subprocess

import pytest

import cuda_monitor as cm
from cuda_monitor._native.origins.tensors import REPORT_FUNCTION
from tests.cli.support import counts, write

UNTIL_SAVED = """
        import glob
        from tests.standin.gpu import Gpu, call_number
        torch.is_available()
        gpu = Gpu(holding_gil=True)
        def wait_until_saved():
            launch()
            while not glob.glob(f"job/*-{os.getpid()}/kernels/part-*"):
                time.sleep(0.01)
"""


@pytest.fixture
def killed(run_shell, with_torch, extension, tmp_path):
    """Runs a script, whose last records only a journal can keep. Gives the joined trace."""

    def run(script, *options):
        with_torch(f"{UNTIL_SAVED}{script}\n        {extension}.work_until_killed(os.getpid())")
        done, traces = run_shell("$PYTHON main.py; echo $?", *options)
        assert (done.stdout, len(traces)) == ("137\n", 2), done.stderr
        return cm.load(tmp_path / "job")

    return run


def test_tensors_of_both_traces_are_live_at_the_peak(killed, tmp_path):
    source = f"""
        void {REPORT_FUNCTION}(long at, long size, long total, long reserved, short device) {{}}
        void allocate(long address, long size, long allocated) {{
            {REPORT_FUNCTION}(address, size, allocated, 4096, 1);
        }}
    """
    command = "cc", "-shared", "-fPIC", write(tmp_path / "allocator.c", source)
    subprocess.run([*command, "-o", tmp_path / "libc10_cuda.so"], check=True)
    script = f"""
        from cuda_monitor._native.origins import tensors
        allocator = ctypes.PyDLL("./libc10_cuda.so")
        assert tensors.intercept(ctypes.cast(allocator.{REPORT_FUNCTION}, ctypes.c_void_p).value)
        allocator.allocate(1, 100, 100)  # weights
        wait_until_saved()
        allocator.allocate(2, 30, 130)  # activations
    """
    peak = killed(script, "--tensors").memory_peak()
    lines = (tmp_path / "main.py").read_text().splitlines()
    found = {lines[int(row.line.split(":")[-1]) - 1].split()[-1]: row.bytes for row in peak}
    assert found == {"weights": 100, "activations": 30}


def test_collectives_keep_their_sizes_and_groups_and_a_captured_one_counts_once(killed):
    trace = killed("""
        from types import SimpleNamespace
        from tests.origins.test_collectives import FLOAT32, KERNEL, Nccl
        groups = SimpleNamespace(pg_group_ranks={"world": {4: 0, 6: 1}})
        sys.modules["torch.distributed.distributed_c10d"] = SimpleNamespace(_world=groups)
        call = Nccl(lambda: gpu.capture_node(graph, 0))
        call.intercept()
        world, handles = call.communicator(2, 1), []
        for graph in 100, 200:
            call("AllGather", 0, 0, graph, FLOAT32, world)
            handles.append(gpu.instantiate_captured(graph, 1))
        gpu.graph(KERNEL, handle=handles[0])
        wait_until_saved()
        for handle in handles:
            gpu.graph(KERNEL, handle=handle)
        call.launch = lambda: gpu.launch(KERNEL, runtime=False)
        call("AllReduce", 0, 0, 1, FLOAT32, 0, world)
    """)
    assert trace.collectives()[["operation", "bytes", "group_size"]].tolist() == [
        *(("all_gather", size, 2) for size in (800, 800, 1600)),
        ("all_reduce", 4, 2),
    ]
    assert trace._tables.strings[trace["collectives"]["group_ranks_id"][-1]] == "[4, 6]"


def test_each_process_has_its_own_sources_of_code_compiled_after_its_last_save(
    run_shell, with_torch, extension
):
    with_torch(f"""{UNTIL_SAVED}
        from cuda_monitor.recording.compiled import Source, listening, traced
        wait_until_saved()
        module = "layers." + os.environ["RANK"]
        source = Source((("model \\udcff.py", 12, "forward"),), module, "Net", "linear", False)
        operation = traced.TracedOperation("linear", ("forward", "up(x)"), source)
        wrapper = '''def call(args):
            # Topologically Sorted Source Nodes: [linear], Original ATen: [aten.mm]
            extern_kernels.mm()'''
        key = "cab" + "a" * 49
        graph = traced.TracedGraph((operation,), ())
        listening.by_wrapper.add(key, listening.Compilation(graph, "", "", wrapper))
        names = dict(gpu=gpu, number=call_number("cuLaunchKernel"))
        library = '''class extern_kernels:
            mm = lambda: gpu.cupti.standin_call(number, b"product", b"product", False)'''
        exec(compile(library, "/site-packages/library.py", "exec"), names)
        exec(compile(wrapper, f"/cache/ab/{{key}}.py", "exec"), names)
        names["call"](())
        {extension}.work_until_killed(os.getpid())
    """)
    _, traces = run_shell("RANK=0 $PYTHON main.py; RANK=1 $PYTHON main.py; true")
    for rank, trace in enumerate(traces[1::2]):
        line, module = (
            trace.select(name="product").summary(by=by)["name"][-1] for by in ("line", "module")
        )
        assert (line, module) == ("model \\udcff.py:12", f"layers.{rank}")
    assert len(traces) == 4


def test_devices_and_local_memory_are_known_though_python_never_saved(
    run_shell, with_torch, extension
):
    with_torch(f"""
        from tests.recording.test_stack_frames import launch as launch_with_frame
        from tests.standin.gpu import Gpu
        from cuda_monitor.recording import process
        process.devices = tuple
        torch.is_available()
        launch_with_frame(Gpu(holding_gil=True), "spilling", 2640)
        {extension}.work_until_killed(os.getpid())
    """)
    _, (trace,) = run_shell("$PYTHON main.py; true")
    device = trace.info.devices[0]
    assert (device.name, device.multiprocessors) == ("Stand-in GPU", 132)
    assert dict(trace.occupancy()[["name", "local_bytes"]].tolist())["spilling"] == 2640


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_rows_that_wait_for_the_gil_past_the_memory_bound_are_kept(
    run_shell, with_torch, extension, tmp_path, ending
):
    with_torch(f"""
        import cuda_monitor as cm
        cm.Monitor.__init__.__kwdefaults__["max_memory"] = 32 << 20
        torch.is_available()
        sys.setswitchinterval(600)
        {extension}.work_much(400_000)
        {ending}
    """)
    run_shell("$PYTHON main.py; true")
    trace = cm.load(tmp_path / "job")
    assert (counts(trace), trace.health.dropped) == ({"busy": 400_000}, 0)
    assert trace.kernels.nbytes + trace.api_calls.nbytes > 48 << 20
    assert sorted(trace.api_calls.correlation_id) == sorted(set(trace.kernels.correlation_id))
    assert trace.info.finished == (ending == "pass")
