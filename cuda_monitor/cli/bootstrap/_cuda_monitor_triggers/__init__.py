"""Starts the recorder just before a process's first CUDA work, and no earlier than it must.

Until then the process pays for one dictionary look-up an import. Starting late also means that
the framework has chosen its libcupti, and that a parent which only forks never attaches CUPTI.
"""

from __future__ import annotations

import atexit
import os
import sys

from . import driver, hooks

TYPE_CHECKING = False  # Importing `typing` would slow down every interpreter's start.
if TYPE_CHECKING:
    from types import ModuleType

EAGER_VARIABLE = "CUDA_MONITOR_RUN_EAGER"
_RECORDER = "cuda_monitor.cli.recorder"

# These enter CUDA from native code with no warning, so recording starts once they are imported.
_CUDA_LIBRARIES = (
    "ctranslate2",
    "cuda.core",
    "cuda.core.experimental",
    "cupy",
    "faiss",
    "jax_plugins.xla_cuda",  # JAX imports it when it first needs a device.
    "lightgbm",
    "llama_cpp",
    "mlx.core",
    "numba.cuda",
    "nvidia.dali",
    "onnxruntime",
    "paddle",
    "pycuda",
    "rmm",
    "taichi",
    "tensorflow",
    "tensorrt",
    "warp",
    "xgboost",
)
# Their scopes and ranges may open before the first CUDA call.
_ANNOTATORS = ("cuda_monitor", "nvtx")
# A program cannot give the GPU work through the runtime API without one of these.
_RUNTIME_ENTRIES = (
    "cudaFree",
    "cudaGraph",
    "cudaHost",
    "cudaInitDevice",
    "cudaLibrary",
    "cudaMalloc",
    "cudaSetDevice",
    "cudaStreamCreate",
)


class _Process:
    started = False
    eager = False
    """Whether CUDA could be entered at any moment, in a forked child too."""
    initialised_at_fork = False
    cut_off = False
    """Whether CUDA is unusable, as it is after a fork of a process that had initialised it."""


def install() -> None:
    """Arm every trigger."""
    hooks.after_import(
        {
            **dict.fromkeys(_CUDA_LIBRARIES, lambda module: _start_eagerly()),
            **dict.fromkeys(_ANNOTATORS, lambda module: _start()),
            "torch": _watch_torch,
            "cuda.bindings.driver": lambda module: hooks.before_call(module, ["cuInit"], _start),
            "cuda.bindings.runtime": _watch_runtime,
            "multiprocessing.pool": _watch_pool,
        }
    )
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
    atexit.register(_report_missed_work)
    if os.environ.get(EAGER_VARIABLE):
        _start_eagerly()


def _start() -> None:
    if _Process.cut_off:
        return
    first, _Process.started = not _Process.started, True
    try:
        # Every caller goes in, so that a second thread waits until recording has begun.
        __import__(_RECORDER, fromlist=["start"]).start()
    except Exception as error:
        if first:
            _say(f"is not recorded: {sys.executable} cannot load cuda_monitor ({error})")


def _start_eagerly() -> None:
    _Process.eager = True
    _start()


def _watch_runtime(runtime: ModuleType) -> None:
    entries = [
        name
        for name, value in vars(runtime).items()
        if name.startswith(_RUNTIME_ENTRIES) and callable(value) and not isinstance(value, type)
    ]
    hooks.before_call(runtime, entries, _start)


def _watch_torch(torch: ModuleType) -> None:
    try:
        torch.cuda._lazy_call(_start)  # Runs when torch initialises CUDA, here or after a fork.
    except AttributeError:
        _start_eagerly()
    nvtx = getattr(getattr(torch, "_C", None), "_nvtx", None)
    if nvtx is not None:
        hooks.before_call(nvtx, ["markA", "rangePushA", "rangeStartA"], _start)


def _watch_pool(pool: ModuleType) -> None:
    from . import pools

    pools.finish_on_terminate(pool, lambda: getattr(sys.modules.get(_RECORDER), "finish", None))


def _before_fork() -> None:
    _Process.initialised_at_fork = _Process.started and driver.is_initialised()


def _in_forked_child() -> None:
    _Process.cut_off |= _Process.initialised_at_fork
    _Process.started = False
    if _Process.eager:
        _start()


def _report_missed_work() -> None:
    if not (_Process.started or _Process.cut_off) and driver.has_context():
        _say("used CUDA through an unknown library and was not recorded: add --eager")


def _say(message: str) -> None:
    try:
        os.write(2, f"cuda-monitor: process {os.getpid()} {message}\n".encode(errors="replace"))
    except OSError:
        return
