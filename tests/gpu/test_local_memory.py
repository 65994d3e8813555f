"""A kernel's local memory is what the compiler gave it, even if every kernel has some."""

import ctypes
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import cuda_monitor as cm

NAMES = [*(f"void framed<{words}>(int)" for words in (6, 100, 660, 8)), "printing(int)"]


@pytest.fixture
def program(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    source, library = Path(__file__).with_name("stack_frames.cu"), tmp_path / "stack_frames.so"
    options = ["-arch=native", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run(["nvcc", source, *options, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.gpu(cupti12=True)
def test_every_way_to_launch_gives_the_compilers_size(program):
    def check(trace, *numbers):
        rows, kernels = trace.occupancy(), trace.kernels
        totals = zip(trace.names(kernels), kernels.local_memory_total.tolist(), strict=True)
        print(list(dict.fromkeys(totals)), trace.info.devices[0].reservations)
        sizes = {NAMES[number]: program.local_size(number) for number in numbers}
        assert set(rows["name"]) == set(sizes)
        assert rows.local_bytes == pytest.approx([sizes[name] for name in rows["name"]], abs=15)

    assert program.synchronize() == 0
    launches = program.launch, program.launch_with_config, program.launch_cooperative
    for number, launch in enumerate(launches):
        with cm.Monitor() as monitor:
            assert not any(launch(number) for _ in range(500))
        check(monitor.trace, number)

    with cm.Monitor() as monitor:
        assert program.capture(3) == 0
        for number in (0, 4, 0):
            for _ in range(3):
                assert program.launch(number) == program.replay() == program.synchronize() == 0
                time.sleep(0.002)
    check(monitor.trace, 0, 3, 4)

    (node,) = cm.bench(program.replay, repeat=3).kernels
    assert node.local_bytes == program.local_size(3)
    with cm.Monitor():
        (kernel,) = cm.bench(lambda: program.launch(1), repeat=3).kernels
    assert kernel.local_bytes == program.local_size(1)


@pytest.mark.gpu
def test_a_lone_triton_kernel_has_its_spills():
    from tests.gpu import slow_kernels

    function, _ = slow_kernels.spilling_matmul()
    compiled = function()
    with cm.Monitor() as monitor:
        function()
    (row,) = monitor.trace.occupancy()
    assert row.local_bytes == pytest.approx(4 * compiled.n_spills, abs=16)
