"""Tells the library that the driver injects whether this process's agent records it."""

from __future__ import annotations

import os

DRIVER_VARIABLE = "CUDA_INJECTION64_PATH"
NVTX_VARIABLE = "NVTX_INJECTION64_PATH"
PLACE = "_native/injection/libinjection.so"
"""The library's path within the package."""
_NAMED = os.environ.get(DRIVER_VARIABLE, "")
PATH = _NAMED if _NAMED.endswith(PLACE) else None
"""None if another tool has the variable."""
UNCLAIMED, BY_TRIGGER, BY_AGENT = range(3)
"""With `BY_TRIGGER`, a library has been imported whose trigger will start the agent."""


def claim(state: int) -> bool:
    """Say who is to record this process. False if the library has it already."""
    try:
        import ctypes

        return not PATH or bool(ctypes.PyDLL(PATH).cuda_monitor_claim(state))
    except (ImportError, OSError):
        return True


def start_early() -> None:
    """Have the library call `start_after_driver` on another thread, and wait for that."""
    import ctypes

    ctypes.CDLL(PATH).cuda_monitor_start_early()
