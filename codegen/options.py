"""The build's switches. Each is a config setting (`-C jobs=4`) or an environment variable."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(SystemExit):
    """Ends the build with a message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"error: cuda_monitor: {message}")


@dataclass(frozen=True)
class Options:
    """What the builder asked for."""

    cupti_include: str = ""
    cuda_include: str = ""
    jobs: int = 1
    debug: bool = False
    coverage: bool = False
    sanitize: str = ""

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> Options:
        def text(name: str) -> str:
            return environ.get(_variable(name), "").strip()

        def switch(name: str) -> bool:
            return text(name).lower() not in ("", "0", "false", "no", "off")

        if sys.platform != "linux":
            raise BuildError(f"only Linux is supported, and this is {sys.platform}.")
        jobs = text("jobs") or str(len(os.sched_getaffinity(0)))
        if not jobs.isdecimal() or int(jobs) < 1:
            raise BuildError(f"jobs must be a positive whole number, not {jobs!r}.")
        return cls(
            text("cupti_include"),
            text("cuda_include"),
            int(jobs),
            switch("debug"),
            switch("coverage"),
            text("sanitize"),
        )


def _variable(name: str) -> str:
    return f"CUDA_MONITOR_{name.upper()}"


def as_environment(settings: Mapping[str, str | list[str]] | None) -> dict[str, str]:
    """The environment variables that mean the same as our config settings."""
    names = {field.name.replace("_", "-"): field.name for field in fields(Options)}
    variables = {}
    for key, value in (settings or {}).items():
        if key in names:
            variables[_variable(names[key])] = value if isinstance(value, str) else value[-1]
        # Any other key may be meant for setuptools, or for another package's build.
        elif close := difflib.get_close_matches(key, names, n=1, cutoff=0.85):
            raise BuildError(f"there is no setting {key!r}. Did you mean {close[0]!r}?")
    return variables
