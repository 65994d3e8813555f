"""Questions to the CUDA driver, if the process has loaded it."""

from __future__ import annotations

import os


def is_initialised() -> bool:
    """Whether this process has initialised CUDA."""
    return _ask("cuDeviceGetCount") > 0


def has_devices() -> bool:
    """Whether CUDA has any. Unlike the other questions, this initialises it, or waits for that."""
    _ask("cuInit", 0, outputs=0)
    return is_initialised()


def may_have_devices() -> bool:
    """Whether there is a driver, and not every device is hidden. This does not initialise CUDA."""
    try:
        import ctypes

        ctypes.CDLL("libcuda.so.1")
    except (ImportError, OSError):
        return False
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").startswith((*"0123456789", "GPU-", "MIG-"))


def has_context() -> bool:
    """Whether some device's primary context is active. Cheap in a process without the driver."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            if b"/libcuda.so" not in maps.read():
                return False
    except OSError:
        return False
    devices = range(_ask("cuDeviceGetCount"))
    return any(_ask("cuDevicePrimaryCtxGetState", device, outputs=2) for device in devices)


def _ask(function: str, *args: int, outputs: int = 1) -> int:
    """The last output of a call, or 0 if it fails."""
    try:
        import ctypes

        values = [ctypes.c_int() for _ in range(outputs)]
        call = getattr(ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD), function)
    except (AttributeError, ImportError, OSError):
        return 0
    return 0 if call(*args, *map(ctypes.byref, values)) or not values else values[-1].value
