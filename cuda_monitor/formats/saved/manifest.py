"""`manifest.json`: a saved trace's format version, info, health and row counts."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from cuda_monitor import __version__
from cuda_monitor._errors import TraceFormatError
from cuda_monitor.tables import Device, Health, Info

NAME = "manifest.json"
FORMAT = "cuda_monitor trace"
VERSION = 1
"""Raised only by a change that older readers would misread. They ignore keys they do not know."""

STRINGS = "_strings"
"""The folder that keeps the numbering of the string table."""
CONTEXT = "_context_"
"""Prefix of the folders that hold `Tables.context`."""

_T = TypeVar("_T", Device, Health, Info)
_NUMBER, _TEXT = (int, type(None)), (str, type(None))
_TYPES: dict[str, type | tuple[type, ...]] = {
    "int": int,
    "str": str,
    "bool": bool,
    "int | None": _NUMBER,
    "str | None": _TEXT,
}


@dataclass(frozen=True)
class Manifest:
    """What a saved trace says about itself."""

    info: Info = field(default_factory=Info)
    health: Health = field(default_factory=Health)
    rows: Mapping[str, int] = field(default_factory=dict)
    """By folder. An unfinished trace can hold more rows than this, never fewer."""

    def encode(self) -> bytes:
        """The file's content."""
        info = {each.name: getattr(self.info, each.name) for each in fields(Info)}
        info["devices"] = [asdict(device) for device in self.info.devices]
        info["thread_names"] = {str(tid): name for tid, name in self.info.thread_names.items()}
        info["worker_threads"] = sorted(self.info.worker_threads)
        document = {
            "format": FORMAT,
            "version": VERSION,
            "written_by": f"cuda_monitor {__version__}",
            "info": info,
            "health": asdict(self.health),
            "rows": dict(self.rows),
        }
        return json.dumps(document, indent=1, default=int).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes, trace: Path) -> Manifest:
        """Parse the manifest of the trace at `trace`."""
        try:
            document = json.loads(data)
            if not isinstance(document, dict) or document.get("format") != FORMAT:
                raise TraceFormatError(
                    f"{trace} is not a saved trace: its {NAME} is another tool's."
                )
            if document["version"] > VERSION:
                raise TraceFormatError(
                    f"{trace} is in trace format {document['version']}, and this release reads"
                    f" up to format {VERSION}: pip install --upgrade cuda-monitor"
                )
            info, health = document["info"], document["health"]
            return cls(
                _build(
                    Info,
                    info,
                    devices=tuple(_build(Device, device) for device in info["devices"]),
                    thread_names={int(k): str(v) for k, v in info["thread_names"].items()},
                    worker_threads=frozenset(map(int, info["worker_threads"])),
                ),
                _build(Health, health, notes=tuple(map(str, health["notes"]))),
                {name: int(count) for name, count in document["rows"].items()},
            )
        except (
            ValueError,
            TypeError,
            KeyError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as e:
            raise TraceFormatError(
                f"The {NAME} of {trace} is damaged ({type(e).__name__}: {e}). Restore it from a"
                " copy, or read the trace's Parquet files with another tool."
            ) from e


def _build(cls: type[_T], stored: Mapping[str, Any], **converted: Any) -> _T:
    """A dataclass from the stored values of its plain fields, and the others ready made."""
    for each in fields(cls):
        if each.name in stored and each.name not in converted:
            if not isinstance(stored[each.name], _TYPES[str(each.type)]):
                raise TypeError(f"{each.name} should be {each.type}")
            converted[each.name] = stored[each.name]
    return cls(**converted)


def is_ours(folder: Path) -> bool:
    """Whether `folder` holds a manifest of this format, of any version, even a truncated one."""
    try:
        with (folder / NAME).open("rb") as file:
            return f'"{FORMAT}"'.encode() in file.read(1 << 24).replace(b"\0", b"")
    except OSError:
        return False
