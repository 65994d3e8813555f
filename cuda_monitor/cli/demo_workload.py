"""The demo's GPU work: copies, a vector add and a graph, through cuda-bindings."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from cuda_monitor._errors import Error, UnavailableError
from cuda_monitor._support import import_optional
from cuda_monitor.cupti import library
from cuda_monitor.recording.scopes import scope

LENGTH = 1 << 20
LAUNCHES = 20
GRAPH_NODES = 3
REPLAYS = 10

# total[i] += step[i], with one thread an element.
_ADD = """
.visible .entry NAME(.param .u64 total, .param .u64 step) {
    .reg .u32 block, width, lane, index;
    .reg .u64 offset, to, from;
    .reg .f32 a, b;
    mov.u32 block, %ctaid.x;
    mov.u32 width, %ntid.x;
    mov.u32 lane, %tid.x;
    mad.lo.u32 index, block, width, lane;
    mul.wide.u32 offset, index, 4;
    ld.param.u64 to, [total];
    ld.param.u64 from, [step];
    add.u64 to, to, offset;
    add.u64 from, from, offset;
    ld.global.f32 a, [to];
    ld.global.f32 b, [from];
    add.f32 a, a, b;
    st.global.f32 [to], a;
    ret;
}
"""
_EAGER, _GRAPHED = b"_Z10vector_addPfPKf", b"_Z19vector_add_in_graphPfPKf"
_PTX = b".version 7.0\n.target sm_50\n.address_size 64\n" + b"".join(
    _ADD.encode().replace(b"NAME", name) for name in (_EAGER, _GRAPHED)
)
_BLOCK = 256


def _ok(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise UnavailableError(f"CUDA answered {result[0].name}. Run `cuda-monitor doctor`.")
    return result[-1]


class Workload:
    """A context with the kernels loaded. Raises `UnavailableError` if there is no GPU."""

    def __init__(self) -> None:
        library.driver_version()
        self._cuda = cuda = import_optional("cuda.bindings.driver", "cuda-bindings", "The demo")
        try:
            _ok(cuda.cuInit(0))
        except RuntimeError as error:
            raise UnavailableError(f"cuda-bindings cannot use this driver: {error}") from error
        _ok(cuda.cuCtxSetCurrent(_ok(cuda.cuDevicePrimaryCtxRetain(0))))
        self._module = _ok(cuda.cuModuleLoadData(_PTX + b"\0"))
        self._stream = _ok(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def run(self) -> None:
        """Do the work, and check its result."""
        cuda, stream = self._cuda, self._stream
        step = np.arange(LENGTH, dtype=np.float32) % 1000
        result = np.empty_like(step)
        on_gpu = [_ok(cuda.cuMemAlloc(step.nbytes)) for _ in range(2)]
        arguments = (tuple(map(int, on_gpu)), (ctypes.c_void_p,) * 2)

        def launch(name: bytes, count: int) -> None:
            kernel = _ok(cuda.cuModuleGetFunction(self._module, name))
            shape = (LENGTH // _BLOCK, 1, 1, _BLOCK, 1, 1)
            for _ in range(count):
                _ok(cuda.cuLaunchKernel(kernel, *shape, 0, stream, arguments, 0))

        with scope("upload"):
            _ok(cuda.cuMemsetD8Async(on_gpu[0], 0, step.nbytes, stream))
            _ok(cuda.cuMemcpyHtoDAsync(on_gpu[1], step, step.nbytes, stream))
        with scope("add"):
            launch(_EAGER, LAUNCHES)
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _ok(cuda.cuStreamBeginCapture(stream, mode))
        launch(_GRAPHED, GRAPH_NODES)
        graph = _ok(cuda.cuGraphInstantiate(_ok(cuda.cuStreamEndCapture(stream)), 0))
        with scope("graph"):
            for _ in range(REPLAYS):
                _ok(cuda.cuGraphLaunch(graph, stream))
        with scope("download"):
            _ok(cuda.cuMemcpyDtoHAsync(result, on_gpu[0], step.nbytes, stream))
            _ok(cuda.cuStreamSynchronize(stream))
        for pointer in on_gpu:
            _ok(cuda.cuMemFree(pointer))
        if not np.array_equal(result, step * np.float32(LAUNCHES + GRAPH_NODES * REPLAYS)):
            raise Error("The vector add gave a wrong result.")
