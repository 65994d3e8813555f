"""Choose and open libcupti. A process gets one copy: only the first to attach to CUDA works."""

from __future__ import annotations

import ctypes
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from cuda_monitor._errors import UnavailableError
from cuda_monitor._native import abi
from cuda_monitor._support import warn
from cuda_monitor.cupti import _driver
from cuda_monitor.cupti.quirks import Quirk, release_name

__all__ = ["Library", "load"]

_OVERRIDE = "CUDA_MONITOR_LIBCUPTI"
_NAME = re.compile(r"libcupti(-[0-9a-f]+)?\.so(\.\d+)*")
_WHEELS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_cupti/lib"}
_log = logging.getLogger(__name__)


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
    quirks: frozenset[Quirk] = frozenset()
    """The faults and gaps of this version."""

    @property
    def has_v2_records(self) -> bool:
        """Whether it has usable user-defined records."""
        return Quirk.NO_V2_RECORDS not in self.quirks

    @property
    def release(self) -> str:
        """The version for people: "12.8", or "13.4 Update 1"."""
        return release_name(self.version)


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


def require_gpu() -> None:
    """Raise `UnavailableError`, with the fix, unless CUDA finds a GPU. This initialises CUDA.

    CUPTI gives only an unknown error without one, so call this once it has failed.
    """
    if failure := _driver.initialise():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f", and that CUDA_VISIBLE_DEVICES={visible!r} names it"
        problem = "it finds no GPU" if failure == "CUDA_ERROR_NO_DEVICE" else "CUDA does not start"
        raise UnavailableError(
            f"There is an NVIDIA driver, but {problem} ({failure}), so nothing can be recorded."
            f" Check that nvidia-smi lists a GPU{hint}."
        )


def _choose(driver: int) -> tuple[str, str]:
    loaded = loaded_copies()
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
    if framework := _copy_of_framework():
        return framework[0], f"it is the copy that {framework[1]} will load"
    for path in installed_copies(driver // 1000):
        return path, "it is the first installed copy that suits the driver"
    return _from_system(driver // 1000), "cuda-pathfinder found it"


def _from_system(major: int) -> str:
    wheel = "nvidia-cuda-cupti" if major >= 13 else "nvidia-cuda-cupti-cu12"
    problem = UnavailableError(
        f"No libcupti that suits this driver (CUDA {major}) was found."
        + (f" Run `pip install {wheel}`, or set {_OVERRIDE}." if major >= 12 else " Update it.")
    )
    # pathfinder loads what it finds, and could find one that is too new for the driver.
    if major < 12 or (major == 12 and installed_copies(13)):
        raise problem
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return str(load_nvidia_dynamic_lib("cupti").abs_path or loaded_copies()[0])
    except (RuntimeError, OSError, ValueError) as error:
        raise problem from error


def _open(path: str, reason: str) -> Library:
    version = ctypes.c_uint32()
    first = next(iter(loaded_copies()), None)
    try:
        # Global: PyTorch maps its own copy whatever is loaded, but then uses this one's symbols.
        handle = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
        failed = handle.cuptiGetVersion(ctypes.byref(version))
    except (OSError, AttributeError) as error:
        raise UnavailableError(
            f"Cannot use {path} as libcupti ({error}). Set {_OVERRIDE} to a working copy."
        ) from error
    if failed:
        require_gpu()
        raise UnavailableError(
            f"{path} does not work with this driver (cuptiGetVersion gave {failed})."
            f" Check that nvidia-smi runs, or set {_OVERRIDE} to an older copy."
        )
    abi.bind(handle._handle)
    quirks = frozenset(quirk for quirk in Quirk if quirk.first <= version.value <= quirk.last)
    _log.debug("Using %s, version %d, since %s.", path, version.value, reason)
    _log.debug("Its quirks: %s.", ", ".join(sorted(quirk.name for quirk in quirks)))
    earlier_copy = None if first == os.path.realpath(path) else first
    return Library(path, version.value, reason, earlier_copy, quirks)


def mapped_files() -> list[str]:
    """The shared libraries that this process has loaded."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = (line[line.find("/") :].rstrip("\n") for line in maps if ".so" in line)
        return list(dict.fromkeys(path for path in paths if path.startswith("/")))


def loaded_copies() -> list[str]:
    """The copies that this process has loaded."""
    return [path for path in mapped_files() if _NAME.fullmatch(os.path.basename(path))]


def _copy_of_framework() -> tuple[str, str] | None:
    """The copy that the installed framework will load, and that framework's name."""
    torch = PathFinder.find_spec("torch")
    if torch is not None and torch.origin:
        home = Path(torch.origin).parent
        version = home / "version.py"
        text = version.read_text(errors="replace") if version.is_file() else ""
        if match := re.search(r"^cuda\b.*?['\"](\d+)\.", text, re.MULTILINE):
            major = int(match[1])
            beside = [home / "lib", home.parent / _WHEELS.get(major, "")]
            for path in _copies([*beside, *_folders(major)], major):
                return path, "torch"
    for major in _WHEELS:
        if PathFinder.find_spec(f"jax_cuda{major}_plugin"):
            for path in _copies(list(_folders(major)), major):
                return path, "JAX"
    return None


def installed_copies(newest_major: int) -> list[str]:
    """Every copy found, of that CUDA major version or an older one, newest major first."""
    majors = [major for major in _WHEELS if major <= newest_major]
    return [path for major in majors for path in _copies(list(_folders(major)), major)]


def _folders(major: int) -> Iterator[Path]:
    if major in _WHEELS:
        yield from (Path(entry, _WHEELS[major]) for entry in sys.path if entry)
    yield Path(sys.prefix, "lib")
    roots = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    for root in filter(None, roots):
        yield from (Path(root, "extras/CUPTI/lib64"), Path(root, "lib64"))


def _copies(folders: list[Path], major: int) -> Iterator[str]:
    for folder in dict.fromkeys(folders):
        yield from map(str, sorted(folder.glob(f"libcupti*.so.{major}")))
