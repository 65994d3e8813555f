"""Choose and open libcupti. A process gets one copy: only the first to attach to CUDA works."""

from __future__ import annotations

import ctypes
import os
import threading
from dataclasses import dataclass

from cuda_monitor._errors import UnavailableError
from cuda_monitor._native import abi
from cuda_monitor._support import warn
from cuda_monitor.cupti import _locate

__all__ = ["Library", "load"]

_OVERRIDE = "CUDA_MONITOR_LIBCUPTI"
_FIRST_OF_CUDA_13 = 130000
_FIRST_WITH_V2 = 130300


@dataclass(frozen=True)
class Library:
    """The libcupti in use."""

    path: str
    version: int
    """As `cuptiGetVersion` gives it: 130401 for 13.4 update 1, 26 for 12.8."""
    reason: str
    """Why this copy was chosen."""
    earlier_copy: str | None = None
    """Another copy that was loaded first, and that the framework therefore uses."""

    @property
    def has_v2_records(self) -> bool:
        """Whether it has usable user-defined records."""
        return self.version >= _FIRST_WITH_V2

    @property
    def release(self) -> str:
        """The version for people: "13.4", or "12 (API 26)"."""
        return release_name(self.version)


def release_name(version: int) -> str:
    """A `cuptiGetVersion` number for people. Before 13.0 it was a serial number."""
    if version < _FIRST_OF_CUDA_13:
        return f"12 (API {version})"
    return f"{version // 10_000}.{version // 100 % 100}"


_lock = threading.RLock()
_library: Library | None = None


def load() -> Library:
    """Open libcupti, once. Raises `UnavailableError`, with the fix, if that cannot be done."""
    global _library
    if _library is None:
        with _lock:
            _library = _library or _open(*_choose(driver_version()))
    return _library


def driver_version() -> int:
    """The newest CUDA that the driver supports, as 13000 for 13.0. Does not initialise CUDA."""
    # Checked first: without a driver, some versions of CUPTI crash in any call.
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        failed = True
    if failed:
        raise UnavailableError(
            "No NVIDIA driver was found (libcuda.so.1), so nothing can be recorded here. Install"
            " the driver, or start the container with GPU access. Reading traces needs no GPU."
        )
    return version.value


def _choose(driver: int) -> tuple[str, str]:
    loaded = _locate.loaded()
    if named := os.environ.get(_OVERRIDE):
        if not os.path.isfile(named):
            raise UnavailableError(
                f"{_OVERRIDE} is {named!r}, which is not a file. Fix or unset it."
            )
        if loaded and os.path.realpath(named) not in loaded:
            warn(
                f"{_OVERRIDE} names {named}, but {loaded[0]} is loaded already, and only one copy"
                " can record. Call cuda_monitor.cupti.library.load() before importing the"
                " framework, so that both use the same."
            )
        return os.path.abspath(named), f"{_OVERRIDE} names it"
    if loaded:
        return loaded[0], "it was loaded already"
    if framework := _locate.of_framework():
        return framework[0], f"it is the copy that {framework[1]} will load"
    for path in _locate.installed(driver // 1000):
        return path, "it is the first installed copy that suits the driver"
    return _from_system(driver // 1000), "cuda-pathfinder found it"


def _from_system(major: int) -> str:
    wheel = "nvidia-cuda-cupti" if major >= 13 else "nvidia-cuda-cupti-cu12"
    problem = UnavailableError(
        f"No libcupti that suits this driver (CUDA {major}) was found."
        + (f" Run `pip install {wheel}`, or set {_OVERRIDE}." if major >= 12 else " Update it.")
    )
    # pathfinder loads what it finds, and could find one that is too new for the driver.
    if major < 12 or (major == 12 and _locate.installed(13)):
        raise problem
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return str(load_nvidia_dynamic_lib("cupti").abs_path or _locate.loaded()[0])
    except (RuntimeError, OSError, ValueError) as error:
        raise problem from error


def _open(path: str, reason: str) -> Library:
    version = ctypes.c_uint32()
    first = next(iter(_locate.loaded()), None)
    try:
        # Global: PyTorch maps its own copy whatever is loaded, but then uses this one's symbols.
        handle = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
        failed = handle.cuptiGetVersion(ctypes.byref(version))
    except (OSError, AttributeError) as error:
        raise UnavailableError(
            f"Cannot use {path} as libcupti ({error}). Set {_OVERRIDE} to a working copy."
        ) from error
    if failed:
        raise UnavailableError(
            f"{path} does not work with this driver (cuptiGetVersion gave {failed})."
            f" Check that nvidia-smi runs, or set {_OVERRIDE} to an older copy."
        )
    abi.bind(handle._handle)
    return Library(path, version.value, reason, None if first == os.path.realpath(path) else first)
