"""Find the CUPTI headers, and the CUDA headers that they include."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from codegen.options import BuildError, Options

OLDEST = (13, 3)
WHEELS = ["nvidia-cuda-cupti>=13.3,<14", "nvidia-cuda-runtime>=13,<14", "nvidia-cuda-crt>=13,<14"]
_CUDA_FILES = ("cuda.h", "builtin_types.h", "crt/host_defines.h")


@dataclass(frozen=True)
class Headers:
    """A usable set of headers."""

    cupti: Path
    cuda: tuple[Path, ...]
    version: tuple[int, int]
    origin: str

    @property
    def include_dirs(self) -> list[str]:
        """CUPTI's folder first: a toolkit's may hold an older CUPTI."""
        return [str(path) for path in dict.fromkeys((self.cupti, *self.cuda))]

    def __str__(self) -> str:
        return f"CUPTI {_dotted(self.version)} headers from {self.origin}: {self.cupti}"


def find(options: Options) -> Headers:
    """The local install's headers if they are new enough, else those of NVIDIA's wheels."""
    rejected: list[str] = []
    found = find_local(options, rejected) or _first_usable(
        _wheel_folders("nvidia-cuda-cupti"), "NVIDIA's wheels", options, rejected
    )
    if found is None:
        raise _nothing_usable(rejected)
    return found


def find_local(options: Options, rejected: list[str] | None = None) -> Headers | None:
    """Usable headers outside the wheels, if any. An explicit folder must be usable."""
    rejected = [] if rejected is None else rejected
    if not options.cupti_include:
        return _first_usable(_toolkit_folders(), "the local CUDA install", options, rejected)
    folder = Path(options.cupti_include).absolute()
    if not (folder / "cupti_activity.h").is_file():
        rejected.append(f"{folder}: cupti-include names it, but it has no cupti_activity.h")
    found = _first_usable([folder], "the cupti-include setting", options, rejected)
    if found is None:
        raise _nothing_usable(rejected)
    return found


def _first_usable(
    folders: Iterable[Path], origin: str, options: Options, rejected: list[str]
) -> Headers | None:
    for folder in dict.fromkeys(path.resolve() for path in folders):
        if not (folder / "cupti_activity.h").is_file():
            continue
        version = _version(folder)
        if version < OLDEST:
            age = f"CUPTI {_dotted(version)}" if version[0] else "a CUPTI older than 13.0"
            rejected.append(f"{folder}: {age}, which is too old")
            continue
        explicit = [Path(path).absolute() for path in options.cuda_include.split(":") if path]
        search = explicit or [
            folder,
            *_wheel_folders("nvidia-cuda-runtime", "nvidia-cuda-crt"),
            *_toolkit_folders(),
        ]
        homes = {n: next((p for p in search if (p / n).is_file()), None) for n in _CUDA_FILES}
        if missing := [name for name, home in homes.items() if home is None]:
            rejected.append(f"{folder}: CUPTI {_dotted(version)}, but no {', '.join(missing)}")
            continue
        return Headers(folder, tuple(home for home in homes.values() if home), version, origin)
    return None


def _toolkit_folders() -> Iterator[Path]:
    from cuda.pathfinder import get_cuda_path_or_home

    named = get_cuda_path_or_home()
    roots = [named] if named else [os.environ.get("CONDA_PREFIX"), "/usr/local/cuda"]
    targets = ["sbsa", "aarch64"] if platform.machine() == "aarch64" else [platform.machine()]
    for root in map(Path, filter(None, roots)):
        yield root / "extras/CUPTI/include"
        yield root / "include"
        yield from (root / f"targets/{target}-linux/include" for target in targets)


def _wheel_folders(*distributions: str) -> Iterator[Path]:
    # cuda-pathfinder would look in the environment outside pip's isolated one.
    for name in distributions:
        try:
            yield Path(str(metadata.distribution(name).locate_file("nvidia/cu13/include")))
        except metadata.PackageNotFoundError:
            continue


def _version(folder: Path) -> tuple[int, int]:
    """Major and minor version. Before 13.0 the header holds a small serial number: (0, 0)."""
    header = folder / "cupti_version.h"
    text = header.read_text(errors="replace") if header.is_file() else ""
    match = re.search(r"#define\s+CUPTI_API_VERSION\s+(\d+)", text)
    number = int(match[1]) if match else 0
    return number // 10_000, number // 100 % 100


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _nothing_usable(rejected: list[str]) -> BuildError:
    found = "".join(f"\n  {line}" for line in rejected) or " no CUPTI headers."
    wheels = " ".join(f"'{wheel}'" for wheel in WHEELS)
    return BuildError(
        f"the build needs the headers of CUPTI {_dotted(OLDEST)} or newer, and CUDA 13's.\n"
        f"Found:{found}\n"
        "To get them, do one of these:\n"
        "  build with isolation (pip's default) and no cupti-include, which fetches them;\n"
        f"  pip install {wheels}\n"
        "  set CUDA_PATH to a new enough toolkit;\n"
        "  pass -C cupti-include=FOLDER -C cuda-include=FOLDER[:FOLDER]."
    )
