"""`Gpu`: the program's side of the stand-in. For use in child processes only."""

import ctypes
import itertools
import os
import time
from array import array
from contextlib import contextmanager
from ctypes import c_char_p, c_size_t, c_uint64, c_void_p
from functools import cache

from cuda_monitor._native.host.callback import NVTX_START_CALLBACKS
from cuda_monitor._native.origins.scope_history import NVTX_CALLBACKS
from cuda_monitor.cupti import (
    ActivityFlag,
    ActivityKind,
    CallbackDomain,
    MemcpyKind,
    ResourceCallback,
    Result,
    _calls,
)

NEVER = 2**64 - 1
PUSH_CALLBACK, POP_CALLBACK = NVTX_CALLBACKS[0], NVTX_CALLBACKS[3]
DEVICE_LAUNCH = 4  # The flag with which such a graph is instantiated.


class Settings(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint64)
        for name in (
            "version",
            "next_correlation",
            "newest_field",
            "ignores_new_fields",
            "delivers_late",
            "flush_period",
            "is_wsl",
            "straddlers",
        )
    )


class Work(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("kind", "count", "nodes", "duration", "running")),
        *((name, c_uint64) for name in ("device", "stream", "grid", "block", "bytes", "copy_kind")),
        *((name, c_uint64) for name in ("graph", "null_stream", "runtime", "driver")),
        *((name, c_uint64) for name in ("linger_us", "return_us", "hidden_ns", "body_turns")),
        ("local_total", c_uint64),
        *((name, c_void_p) for name in ("runtime_name", "driver_name", "name", "recorded_name")),
    )


@cache
def call_number(function):
    kind = ActivityKind.RUNTIME if function.startswith("cuda") else ActivityKind.DRIVER
    return _calls.numbers(kind, function)[0]


class Gpu:
    """Launches imaginary work, and looks into and steers the stand-in libcupti.

    With `holding_gil`, its calls keep the GIL, as a framework's do.
    """

    def __init__(self, *, initialise=True, holding_gil=False):
        folder = os.environ["STANDIN_FOLDER"]
        self.driver = ctypes.CDLL(f"{folder}/libcuda.so.1")
        self.cupti = (ctypes.PyDLL if holding_gil else ctypes.CDLL)(f"{folder}/libcupti.so.13")
        self.cupti.standin_keep.restype = c_void_p
        self.cupti.standin_next_call.restype = c_char_p
        self.cupti.standin_is_enabled.restype = ctypes.c_bool
        self.cupti.standin_attribute.restype = c_uint64
        self.settings = Settings.in_dll(self.cupti, "standin_settings")
        self.keep = cache(self._keep)
        self._marker_ids = itertools.count(1)
        if initialise:
            self.driver.cuInit(0)

    def _keep(self, text):
        return self.cupti.standin_keep(text.encode() if isinstance(text, str) else text)

    def _submit(self, functions, name=None, *, recorded_as=None, **details):
        work = Work(**{"count": 1, "duration": 100, "stream": 7, **details})
        if name is not None:
            work.name, work.recorded_name = self.keep(name), self.keep(recorded_as or name)
        for function in functions:
            layer = "runtime" if function.startswith("cuda") else "driver"
            setattr(work, layer, call_number(function))
            setattr(work, f"{layer}_name", self.keep(function))
        self.cupti.standin_submit(ctypes.byref(work))

    # What a program does.

    def launch(self, name="tiny", count=1, *, grid=1, block=1, runtime=True, **details):
        """Kernels that have finished at once.

        Details: `duration` in ns, `device`, `stream`, `recorded_as` for a stale name, and
        `return_us` for how long the call takes to return after that.
        """
        functions = ["cudaLaunchKernel"] * runtime + ["cuLaunchKernel"]
        kind = ActivityKind.CONCURRENT_KERNEL
        self._submit(functions, name, kind=kind, count=count, grid=grid, block=block, **details)

    def spin(self, seconds, name="spin"):
        """A kernel that really is unfinished for so long. Later ones do not wait for it."""
        self.launch(name, duration=int(seconds * 1e9), running=True)

    def hang(self, name="hang"):
        """A kernel that runs until `release`."""
        self.launch(name, duration=NEVER, running=True)

    def release(self):
        self.cupti.standin_release()

    def instantiate(self, *, conditional=False, device_launch=False):
        """The handle of a new graph."""
        c_uint64.in_dll(self.driver, "standin_graph_flags").value = DEVICE_LAUNCH * device_launch
        return self.cupti.standin_instantiate(conditional)

    def capture_node(self, graph, position):
        """Add a node to the graph with this id, which is not instantiated."""
        self.cupti.standin_add_node(c_uint64(graph << 32 | position), None)

    def instantiate_captured(self, graph, nodes):
        """The handle of a new graph, whose nodes are clones."""
        handle = self.instantiate()
        for position in range(nodes):
            clone, original = (c_uint64(each << 32 | position) for each in (handle >> 1, graph))
            self.cupti.standin_add_node(clone, original)
        return handle

    def update_graph(self, handle, graph):
        self.cupti.standin_update_graph(handle, graph)

    def graph(self, name="node", nodes=1, count=1, *, handle=None, linger=0, **details):
        """Replays of a graph of kernels: a new one, unless `handle` is given.

        Each call stays in the driver for `linger` seconds. After the first node come `hidden_ns`
        without a record, or `body_turns` kernels of a conditional node.
        """
        kind = ActivityKind.CONCURRENT_KERNEL
        functions = ["cudaGraphLaunch", "cuGraphLaunch"]
        graph = {"nodes": nodes, "graph": handle or self.instantiate(), **details}
        graph["linger_us"] = int(linger * 1e6)
        self._submit(functions, name, kind=kind, count=count, grid=1, block=1, **graph)

    def copy(self, size, direction="htod", **details):
        copy_kind = MemcpyKind[direction.upper()]
        kind = ActivityKind.MEMCPY
        self._submit(["cudaMemcpyAsync"], kind=kind, bytes=size, copy_kind=copy_kind, **details)

    def memset(self, size, **details):
        self._submit(["cudaMemsetAsync"], kind=ActivityKind.MEMSET, bytes=size, **details)

    def call(self, function, count=1, **details):
        """A runtime or driver call that gives the GPU no work."""
        self._submit([function], count=count, **details)

    def unload_module(self):
        self.notify(CallbackDomain.RESOURCE, ResourceCallback.MODULE_UNLOAD_STARTING)

    def notify(self, domain, callback):
        """A subscriber callback that is not an API call."""
        self.cupti.standin_notify(domain, callback)

    def mark(self, name):
        self._mark(ActivityFlag.MARKER_INSTANTANEOUS, next(self._marker_ids), name)

    def range_start(self, name):
        """Begin a start/end range, which any thread may end."""
        number = next(self._marker_ids)
        self._mark(ActivityFlag.MARKER_START, number, name, NVTX_START_CALLBACKS[0])
        return number

    def range_push(self, name):
        number = next(self._marker_ids)
        self._mark(ActivityFlag.MARKER_START, number, name, PUSH_CALLBACK)
        return number

    def range_end(self, number):
        self._mark(ActivityFlag.MARKER_END, number, None)

    @contextmanager
    def range(self, name):
        number = self.range_push(name)
        yield
        self._mark(ActivityFlag.MARKER_END, number, None, POP_CALLBACK)

    def _mark(self, flag, number, name, callback=0):
        self.cupti.standin_mark(flag, number, c_void_p(name and self.keep(name)), callback)

    def fail_context(self, error=719):
        """Give the CUDA context a sticky error."""
        ctypes.c_int.in_dll(self.driver, "standin_sticky_error").value = error

    # The stand-in itself.

    def deliver(self, data, layout=()):
        """Have the stand-in's thread deliver these bytes as a buffer, and wait until it has."""
        words = array("I", layout).tobytes()
        self.cupti.standin_deliver(bytes(data), c_size_t(len(data)), words, c_size_t(len(layout)))
        self.wait_for_delivery()

    def wait_for_delivery(self):
        """Wait until the stand-in's thread has handed back every full buffer."""
        while self.cupti.standin_backlog():
            time.sleep(0.001)

    def set_classic_size(self, kind, size):
        (c_size_t * (kind + 1)).in_dll(self.cupti, "standin_classic_sizes")[kind] = size

    def fail(self, function, result=Result.ERROR_UNKNOWN):
        """Make a CUPTI function fail from now on, or with `Result.SUCCESS`, work again."""
        self.cupti.standin_fail(function.encode(), result)

    def journal(self):
        """The CUPTI functions called since the last look. A run of equal calls counts once."""
        return [name.decode() for name in iter(self.cupti.standin_next_call, None)]

    def attribute(self, attribute):
        return self.cupti.standin_attribute(attribute)

    @property
    def enabled_kinds(self):
        return {kind for kind in ActivityKind if self.cupti.standin_is_enabled(kind)}

    @property
    def lingering(self):
        """How many threads are in the middle of a slow call."""
        return ctypes.c_int.in_dll(self.cupti, "standin_lingering").value

    @property
    def subscribers(self):
        return self.cupti.standin_subscribers()

    @property
    def records(self):
        """What `trace.info.records` should say when no other tool is about."""
        return "v2" if self.settings.version >= 130300 else "classic"
