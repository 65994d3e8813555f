"""Where a trace came from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Reservation:
    """The driver's own part of every thread's local memory, in the kernels of some period."""

    bytes: int
    first: int
    """When the first kernel that showed it began."""
    last: int


def merged_reservations(reservations: Iterable[Reservation]) -> tuple[Reservation, ...]:
    """One for each size."""
    found: dict[int, Reservation] = {}
    for each in reservations:
        known = found.get(each.bytes, each)
        found[each.bytes] = Reservation(
            each.bytes, min(known.first, each.first), max(known.last, each.last)
        )
    return tuple(found.values())


@dataclass(frozen=True)
class Device:
    """A GPU. A number that the source did not give is 0."""

    id: int
    name: str = ""
    multiprocessors: int = 0
    memory_bytes: int = 0
    compute_capability: str = ""
    memory_bytes_per_s: int = 0
    clock_hz: int = 0
    """That of its multiprocessors, at their peak."""
    reservations: tuple[Reservation, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Info:
    """The process, library and devices behind a trace."""

    records: str = "imported"
    """`"v2"`, `"classic"` or `"imported"`."""
    cupti_version: int | None = None
    """As `cuptiGetVersion` gives it: 130401 for 13.4 update 1, 26 for 12.8."""
    cupti_path: str | None = None
    devices: tuple[Device, ...] = ()
    host: str | None = None
    pid: int | None = None
    rank: int | None = None
    start: int | None = None
    """When recording began, in nanoseconds since the Unix epoch."""
    end: int | None = None
    finished: bool = True
    """False for a streamed trace whose writer never closed it."""
    thread_names: Mapping[int, str] = field(default_factory=dict)
    worker_threads: frozenset[int] = frozenset()
    """Threads that a framework owns, such as PyTorch's autograd threads."""
    world_size: int | None = None
    """How many ranks the job has, if the source says."""
    program: str | None = None
    """The script that was recorded, such as `train.py`."""


def with_reservations(info: Info, by_device: Mapping[int, Iterable[Reservation]]) -> Info:
    """The info with these added to its devices' own."""
    devices = []
    for device in info.devices:
        both = (*device.reservations, *by_device.get(device.id, ()))
        devices.append(replace(device, reservations=merged_reservations(both)))
    return replace(info, devices=tuple(devices))
