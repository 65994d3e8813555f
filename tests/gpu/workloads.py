"""Known GPU work through the driver API, with no framework."""

import ctypes
import time
from contextlib import contextmanager

from cuda.bindings import driver

from tests.gpu import ptx

BUFFER_BYTES = 16 << 20
"""The largest copy or memset."""

_PRELOADED = {"tiny": ptx.COUNT, "spin": ptx.SPIN, "wait_for_host": ptx.WAIT, "fault": ptx.FAULT}
_ARGUMENT_TYPES = (ctypes.c_uint64, ctypes.c_uint64)


class CudaError(RuntimeError):
    """A driver call failed."""


def check(result):
    """What a cuda-bindings call returned, less its status, which must be success."""
    status, *values = result
    if int(status):
        raise CudaError(status.name)
    return values[0] if len(values) == 1 else values


def _dimensions(size):
    return (size, 1, 1) if isinstance(size, int) else (*size, 1, 1)[:3]


class Gpu:
    """A context on device 0 (the primary one unless `own_context`), a stream and some memory.

    Each method puts on the device exactly the work that it names, and none waits for it but `sync`,
    `count` and copies from or to pageable memory. Any thread may call them.

    A kernel's name is any PTX identifier, mangled C++ included. A new name loads a module, which
    can wait for running kernels: `load` it beforehand where that matters.
    """

    def __init__(self, *, own_context=False):
        check(driver.cuInit(0))
        self.device = check(driver.cuDeviceGet(0))
        if own_context:
            self.context = check(driver.cuCtxCreate(None, 0, self.device))
        else:
            self.context = check(driver.cuDevicePrimaryCtxRetain(self.device))
        self.stream = self.new_stream()
        self._modules = []
        self._functions = {}
        self._load(_PRELOADED)
        self._counter = int(check(driver.cuMemAlloc(8)))
        self._memory = int(check(driver.cuMemAlloc(2 * BUFFER_BYTES)))
        self._pageable = ctypes.create_string_buffer(BUFFER_BYTES)
        self._pinned = int(check(driver.cuMemHostAlloc(BUFFER_BYTES, 0)))
        flags = int(check(driver.cuMemHostAlloc(8, driver.CU_MEMHOSTALLOC_DEVICEMAP)))
        self._flags = (ctypes.c_uint32 * 2).from_address(flags)
        self._flags_on_device = int(check(driver.cuMemHostGetDevicePointer(flags, 0)))
        check(driver.cuMemsetD8(self._counter, 0, 8))
        self.sync()

    def launch(self, name="tiny", count=1, grid=1, block=1, *, shared=0, stream=None):
        """Launch a kernel that adds one to `count()`. `grid` and `block` are ints or tuples."""
        shape = (*_dimensions(grid), *_dimensions(block), shared)
        self._launch(name, ptx.COUNT, (self._counter, 0), stream, shape, count)

    def spin(self, seconds, name="spin", *, stream=None):
        """Launch a kernel that runs for this long by the device's clock."""
        self._launch(name, ptx.SPIN, (0, round(seconds * 1e9)), stream)

    @contextmanager
    def blocked(self, name="wait_for_host", *, stream=None, limit=30):
        """Keep a kernel running throughout the block, but for at most `limit` seconds."""
        self._flags[:] = 0, 0
        self._launch(name, ptx.WAIT, (self._flags_on_device, round(limit * 1e9)), stream)
        try:
            deadline = time.monotonic() + limit
            while not self._flags[1]:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{name} did not start")
                time.sleep(0.001)
            yield
        finally:
            self._flags[0] = 1

    def fault(self):
        """Launch a kernel that leaves the context with a sticky error."""
        self._launch("fault", ptx.FAULT, (0, 0), None)

    def copy(self, direction, nbytes, *, pinned=True, stream=None):
        """Copy `"htod"`, `"dtoh"` or `"dtod"`."""
        host = self._pinned if pinned else ctypes.addressof(self._pageable)
        function, target, source = {
            "htod": (driver.cuMemcpyHtoDAsync, self._memory, host),
            "dtoh": (driver.cuMemcpyDtoHAsync, host, self._memory),
            "dtod": (driver.cuMemcpyDtoDAsync, self._memory + BUFFER_BYTES, self._memory),
        }[direction]
        assert nbytes <= BUFFER_BYTES
        check(function(target, source, nbytes, self._enter(stream)))

    def copy_from(self, peer, nbytes):
        """Copy from another `Gpu`'s context."""
        assert nbytes <= BUFFER_BYTES
        ends = self._memory, self.context, peer._memory, peer.context
        check(driver.cuMemcpyPeerAsync(*ends, nbytes, self._enter()))

    def memset(self, nbytes, value=0, *, stream=None):
        """Set device memory to a byte."""
        assert nbytes <= BUFFER_BYTES
        check(driver.cuMemsetD8Async(self._memory, value, nbytes, self._enter(stream)))

    @contextmanager
    def capture(self):
        """Capture the block's work on `stream` into the `Graph` that this yields.

        The mode is the strict one: a call from any thread that could wait spoils the capture.
        """
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        graph = Graph(self)
        check(driver.cuStreamBeginCapture(self._enter(), mode))
        try:
            yield graph
        finally:
            captured = driver.cuStreamEndCapture(self._enter())
        graph.handle = check(driver.cuGraphInstantiate(check(captured), 0))

    def graph(self, names, branches=1):
        """A graph with a kernel for each name, dealt out to `branches` chains side by side."""
        self.load(*names)
        others = [self.new_stream() for _ in range(branches - 1)]
        streams = [self.stream, *others]
        with self.capture() as graph:
            for stream in others:
                self._order(self.stream, stream)
            for index, name in enumerate(names):
                self.launch(name, stream=streams[index % branches])
            for stream in others:
                self._order(stream, self.stream)
        return graph

    def new_stream(self):
        """Another stream, to pass as `stream=`."""
        self.make_current()
        return check(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def load(self, *names):
        """Load kernels for `launch` ahead of their first use."""
        if new := {name: ptx.COUNT for name in names if (name, ptx.COUNT) not in self._functions}:
            self._load(new)

    def unload(self):
        """Wait for the device, then unload every module."""
        self.sync()
        while self._modules:
            check(driver.cuModuleUnload(self._modules.pop()))
        self._functions.clear()

    def sync(self):
        """Wait for all work in the context."""
        self.make_current()
        check(driver.cuCtxSynchronize())

    def count(self):
        """How many `launch` kernels have run, replays included. Waits, and makes one copy."""
        self.sync()
        value = ctypes.c_uint64()
        check(driver.cuMemcpyDtoH(ctypes.addressof(value), self._counter, 8))
        return value.value

    def used_memory(self):
        """Bytes in use on the device, by all processes."""
        self.make_current()
        free, total = check(driver.cuMemGetInfo())
        return total - free

    def make_current(self):
        """Make the context the calling thread's."""
        check(driver.cuCtxSetCurrent(self.context))

    def _enter(self, stream=None):
        self.make_current()
        return self.stream if stream is None else stream

    def _order(self, first, then):
        event = check(driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        check(driver.cuEventRecord(event, first))
        check(driver.cuStreamWaitEvent(then, event, 0))

    def _load(self, bodies):
        self.make_current()
        module = check(driver.cuModuleLoadData(ptx.module(bodies)))
        self._modules.append(module)
        for name, body in bodies.items():
            self._functions[name, body] = check(driver.cuModuleGetFunction(module, name.encode()))

    def _launch(self, name, body, arguments, stream, shape=(1, 1, 1, 1, 1, 1, 0), count=1):
        if (name, body) not in self._functions:
            self._load({name: body})
        function, stream = self._functions[name, body], self._enter(stream)
        for _ in range(count):
            check(driver.cuLaunchKernel(function, *shape, stream, (arguments, _ARGUMENT_TYPES), 0))


class Graph:
    """A captured and instantiated graph."""

    def __init__(self, gpu):
        self._gpu = gpu
        self.handle = None

    def replay(self, count=1, *, stream=None):
        """Launch the graph `count` times."""
        self._gpu.make_current()
        for _ in range(count):
            check(driver.cuGraphLaunch(self.handle, self._gpu.stream if stream is None else stream))
