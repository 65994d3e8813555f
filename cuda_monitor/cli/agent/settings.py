"""What `cuda-monitor run` tells the processes of its job, through their environment."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cuda_monitor.cli.agent import bootstrap
from cuda_monitor.cli.agent.bootstrap._cuda_monitor_triggers import (
    EAGER_VARIABLE,
    SETTINGS_VARIABLE,
)


@dataclass(frozen=True)
class Settings:
    """How each process records."""

    kinds: list[str]
    folder: str | None
    """The job folder, or None to save no trace."""
    not_before: float = 0.0
    """When recording may begin, in seconds since the Unix epoch."""
    duration: float | None = None
    profiler_range: bool = False
    """Whether to save only what is launched between `cudaProfilerStart` and `cudaProfilerStop`."""
    eager: bool = False
    armed: bool = False
    """Whether to wait for `cuda-monitor capture`. Only a `Watch` records meanwhile."""
    watch: dict[str, Any] = field(default_factory=dict)
    """Options for `Watch`. Empty for a plain `Monitor`."""
    known_problem: str = ""
    """A reason for not recording that the user has been told already."""
    roster: str = ""
    """Where the process makes itself known to `cuda-monitor run`."""
    run_id: str = field(default_factory=lambda: os.urandom(6).hex())
    """What tells this `run` from others that share the job folder."""

    @property
    def saves(self) -> bool:
        """Whether a trace or a dump may be written."""
        return self.folder is not None or "dump_dir" in self.watch

    def environment(self) -> dict[str, str]:
        """The variables that make a Python process, and its children, record."""
        paths = [str(Path(bootstrap.__file__).parent), os.environ.get("PYTHONPATH")]
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            SETTINGS_VARIABLE: json.dumps(asdict(self)),
            EAGER_VARIABLE: "1" if self.eager else "",
        }

    @classmethod
    def parse(cls, text: str) -> Settings:
        """The settings that `environment` wrote."""
        return cls(**json.loads(text))
