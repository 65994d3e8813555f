"""Tells the library that the driver injects whether this process's agent records it."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DRIVER_VARIABLE = "CUDA_INJECTION64_PATH"
NVTX_VARIABLE = "NVTX_INJECTION64_PATH"
PLACE = "_native/injection/libinjection.so"
"""The library's path within the package."""
_NAMED = os.environ.get(DRIVER_VARIABLE, "")
PATH = _NAMED if _NAMED.endswith(PLACE) else None
"""None if another tool has the variable."""
UNCLAIMED, BY_TRIGGER, BY_AGENT = range(3)
"""With `BY_TRIGGER`, a library has been imported whose trigger will start the agent."""
_functions: dict[str, Callable[..., int]] = {}


def claim(state: int) -> bool:
    """Say who is to record this process. False if the library has it for good."""
    return bool(_call("cuda_monitor_claim", state, otherwise=True))


def stand_in() -> None:
    """Have the library record until the agent has started, if it is not too late for that."""
    _call("cuda_monitor_stand_in")


def has_stood_in() -> bool:
    """Whether the library records, or has done so, in the agent's place."""
    return bool(_call("cuda_monitor_has_stood_in"))


def traced_seconds() -> float:
    """How long ago the library began to record, or 0."""
    return _call("cuda_monitor_traced_ms") / 1000


def signal_handler() -> int:
    """The address of the library's handler, which saves and then does what the signal would."""
    return _call("cuda_monitor_signal_handler", result="c_size_t")


def guard_exit(hook: int) -> None:
    """Have the library call this address if C code exits. Call again after each save."""
    if PATH:
        import ctypes

        _call("cuda_monitor_guard_exit", ctypes.c_void_p(hook))


def start_early(*, is_before_driver: bool = False) -> None:
    """Have the library call `start_after_driver` or `start_before_driver`, and wait for that."""
    import ctypes

    ctypes.CDLL(PATH).cuda_monitor_start_early(is_before_driver)


def _call(name: str, *arguments: object, otherwise: int = 0, result: str = "c_int") -> int:
    """A function is looked up once, as that holds the GIL while it waits for the loader's lock."""
    if PATH and name not in _functions:
        try:
            import ctypes

            function = getattr(ctypes.PyDLL(PATH), name)
            function.restype = getattr(ctypes, result)
            _functions[name] = function
        except (ImportError, OSError):
            return otherwise
    return _functions[name](*arguments) if PATH else otherwise
