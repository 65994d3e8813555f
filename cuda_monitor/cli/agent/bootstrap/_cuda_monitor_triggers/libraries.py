"""Where each library is about to use CUDA for the first time.

Any other program is reached through the injected library. These may call `cuInit` in the middle of
their import, or with the GIL held beside other threads, and then no agent can start within it.
"""

from __future__ import annotations

from . import hooks, injection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import FrameType, ModuleType

    from cuda_monitor._import_hook import is_being_imported

    from .hooks import Action
else:
    from ._import_hook import is_being_imported

# These enter CUDA from native code with no warning, so recording starts once they are imported.
UNANNOUNCED = (
    "ctranslate2",
    "cuda.core",
    "cuda.core.experimental",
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


def _start_before_driver() -> None:
    injection.start_early(is_before_driver=True)


def _watch_torch(torch: ModuleType, start: Action) -> None:
    # What is queued here runs when torch initialises CUDA, in this process or after a fork.
    torch.cuda._lazy_call(start)
    if injection.PATH and hasattr(torch._C, "_cuda_getDeviceCount"):
        # No agent can start within torch's `cuInit`, so it starts before. If that was not possible,
        # every thread that asks waits afterwards: the driver tells only of the first.
        asking = ["_cuda_getDeviceCount"]
        disarm_inner = hooks.after_call(torch._C, asking, injection.start_early)
        disarm = hooks.before_call(torch._C, [*asking, "_cuda_init"], _start_before_driver)
        torch.cuda._lazy_call(disarm)
        torch.cuda._lazy_call(disarm_inner)
    if hasattr(torch._C, "_nvtx"):
        disarm = hooks.before_call(torch._C._nvtx, ["markA", "rangePushA", "rangeStartA"], start)
        # Once CUDA has started, put the functions back, so that torch.compile sees the originals.
        torch.cuda._lazy_call(disarm)
    if hasattr(torch._C, "_nccl_version") and hasattr(torch, "distributed"):
        # NCCL's communicators can be made before torch initialises CUDA.
        torch.cuda._lazy_call(hooks.before_call(torch.distributed, ["init_process_group"], start))


def _watch_cupy(cupy: ModuleType, start: Action) -> None:
    """Start at the first allocation or compilation, since one of them precedes any GPU work."""
    cuda = cupy.cuda
    set_allocator, allocator = cuda.set_allocator, cuda.get_allocator()
    armed = True

    def begin() -> None:
        nonlocal armed
        start()
        if armed:
            armed = False
            set_allocator(allocator)

    set_allocator(hooks.preceded(allocator, begin))
    hooks.before_call(cuda, ["set_allocator", "using_allocator"], begin)
    hooks.before_call(cuda.memory, ["set_allocator"], begin)
    hooks.before_call(cuda.runtime, ["malloc", "mallocAsync"], begin)
    hooks.before_call(cuda.compiler, ["_compile_module_with_cache"], begin)


WATCHERS = {"cupy": _watch_cupy, "torch": _watch_torch}
FRAMEWORKS = {"_cuda_monitor_triggers.hooks"} | {
    name.partition(".")[0] for name in (*UNANNOUNCED, *WATCHERS)
}
"""The packages whose calls to the driver are followed by a trigger."""
EXTENSION_CALLERS = ("torch._ops", "torch.utils.cpp_extension")
"""Their modules that call or load other people's code."""


def is_one_calling(frame: FrameType | None) -> bool:
    """Whether this frame is of a library that has a trigger, and calls that library's own code."""
    module = _module_name(frame) if frame else ""
    return _lies_in(module, FRAMEWORKS) and not _lies_in(module, EXTENSION_CALLERS)


def being_imported(frame: FrameType | None) -> str | None:
    """The outermost module of such a library whose import led to this frame."""
    outermost = None
    while frame:
        module = _module_name(frame)
        if (
            frame.f_code.co_name == "<module>"
            and _lies_in(module, FRAMEWORKS)
            and is_being_imported(module)
        ):
            outermost = module
        frame = frame.f_back
    return outermost


def _module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _lies_in(module: str, packages: Iterable[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
