"""Divides the GPU's own timeline into the calls of a function.

The device is drained before and after each call, and a memset of a size that nothing else uses
runs in between. So it does not matter which thread, stream or framework launches the work, nor how
well the host's clock agrees with the GPU's.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cuda_monitor._errors import UnavailableError
from cuda_monitor._support import import_optional

_MARKER_SIZES = itertools.cycle(range(16 * 1_709, 16 * 9_999, 32))
"""Each has its own, as a function that is being timed may start an autotuner that times others."""
_BUS_ID_BYTES = 32
_SECTOR_BYTES, _BLOCK_THREADS = 32, 256
READING_KERNEL = "cuda_monitor_read"
_KERNELS = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry cuda_monitor_empty() { ret; }
.visible .entry cuda_monitor_read(.param .u64 memory) {
    .reg .u32 block, threads, thread, value;
    .reg .u64 address;
    ld.param.u64 address, [memory];
    mov.u32 block, %ctaid.x;
    mov.u32 threads, %ntid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 thread, block, threads, thread;
    mad.wide.u32 address, thread, 32, address;
    ld.volatile.global.u32 value, [address];
    ret;
}
\0"""


class Separator:
    """Drains the contexts in use, and runs the marker in the first of them."""

    _library = 0

    def __init__(self, cold_l2: bool) -> None:
        self._driver = import_optional("cuda.bindings.driver", "cuda-bindings", "bench()")
        self._cold_l2 = cold_l2
        self.size = next(_MARKER_SIZES)

    def __enter__(self) -> Separator:
        with ExitStack() as cleanup:
            self._contexts = self._find_contexts(cleanup)
            self._devices: dict[int, Any] = {}
            for context in self._contexts:
                with self._inside(context):
                    self._devices.setdefault(int(self._call("cuCtxGetDevice")), context)
            with self._inside(self._contexts[0]):
                if self._cold_l2:
                    l2 = self._driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
                    self.size += 2 * self._call(
                        "cuDeviceGetAttribute", l2, next(iter(self._devices))
                    )
                self._memory = self._call("cuMemAlloc", self.size)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        # Statuses go unchecked: after a fault in `fn` they would hide its exception.
        with self._cleanup:
            self._driver.cuCtxPushCurrent(self._contexts[0])
            self._driver.cuMemFree(self._memory)
            self._driver.cuCtxPopCurrent()

    def drain(self) -> None:
        """Wait for all work so far."""
        for context in self._contexts:
            with self._inside(context):
                self._call("cuCtxSynchronize")

    def mark(self) -> None:
        """Drain, then run the marker to its end."""
        self.drain()
        with self._inside(self._contexts[0]):
            self._call("cuMemsetD8", self._memory, 0, self.size)
            self._call("cuCtxSynchronize")

    def launch_empty_kernels(self) -> None:
        """They show the local memory that every kernel has, which tells a graph's spills."""
        for context in self._devices.values():
            with self._inside(context), suppress(UnavailableError):  # It needs the PTX compiler.
                self._call(
                    "cuLaunchKernel", self._kernel("cuda_monitor_empty"), *[1] * 6, 0, 0, 0, 0
                )

    def empty_cache(self) -> None:
        """With `cold_l2`: evict the L2 cache, and leave nothing in it to be written back."""
        self.mark()
        blocks = self.size // (_SECTOR_BYTES * _BLOCK_THREADS)
        arguments = (int(self._memory),), (ctypes.c_void_p,)
        with self._inside(self._contexts[0]):
            size = blocks, 1, 1, _BLOCK_THREADS, 1, 1
            self._call("cuLaunchKernel", self._kernel(READING_KERNEL), *size, 0, 0, arguments, 0)
            self._call("cuCtxSynchronize")

    def bus_ids(self) -> dict[int, str]:
        """Where each device in use is on the PCI bus."""
        found = {d: self._call("cuDeviceGetPCIBusId", _BUS_ID_BYTES, d) for d in self._devices}
        return {device: text.partition(b"\0")[0].decode() for device, text in found.items()}

    @contextmanager
    def on_device(self, device: int) -> Iterator[int]:
        """Make a device's context the current one for a block, and give its handle."""
        with self._inside(context := self._devices.get(device, self._contexts[0])):
            yield int(context)

    def _kernel(self, name: str) -> int:
        """It serves every context. It stays loaded, as unloading code can confuse CUPTI."""
        if not Separator._library:
            library = self._call("cuLibraryLoadData", _KERNELS, [], [], 0, [], [], 0)
            Separator._library = int(library)
        return int(self._call("cuLibraryGetKernel", Separator._library, name.encode()))

    def _find_contexts(self, cleanup: ExitStack) -> list[Any]:
        """The current context and every active primary one; failing those, device 0's."""
        self._call("cuInit", 0)
        current = self._call("cuCtxGetCurrent")
        contexts = {int(current): current} if int(current) else {}
        devices = [self._call("cuDeviceGet", n) for n in range(self._call("cuDeviceGetCount"))]
        active = [d for d in devices if self._call("cuDevicePrimaryCtxGetState", d)]
        for device in active if active or contexts else devices[:1]:
            context = self._call("cuDevicePrimaryCtxRetain", device)
            if active:  # A context made here stays, for `fn` may come to depend on it.
                cleanup.callback(self._driver.cuDevicePrimaryCtxRelease, device)
            contexts.setdefault(int(context), context)
        return list(contexts.values())

    @contextmanager
    def _inside(self, context: Any) -> Iterator[None]:
        self._call("cuCtxPushCurrent", context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def _call(self, function: str, *arguments: object) -> Any:
        """The last value that a driver function returns."""
        status, *values = getattr(self._driver, function)(*arguments)
        if int(status):
            raise UnavailableError(f"bench() cannot go on: {function} failed with {status.name}.")
        return values[-1] if values else None
