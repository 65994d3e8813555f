"""The shape of a Chrome JSON trace: the parts that are read, typed for msgspec."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal

import msgspec

from cuda_monitor.formats import kineto
from cuda_monitor.tables import Device, Health, Info

_NO_ARGUMENTS = msgspec.Raw(b"null")


class ChromeEvent(msgspec.Struct, gc=False):
    """One event. Its arguments are parsed later, and only for the events that become rows."""

    ph: str = ""
    cat: str | None = None
    name: str | int | None = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Decimal | None = None
    dur: Decimal | None = None
    args: msgspec.Raw = _NO_ARGUMENTS


class ChromeArguments(msgspec.Struct, gc=False, rename=kineto.ARGUMENTS):
    """An event's arguments, under the names of the columns that they fill."""

    device_id: int | None = None
    context_id: int | None = None
    stream_id: int | None = None
    correlation_id: int | None = None
    graph_id: int | None = None
    graph_node_id: int | None = None
    registers_per_thread: int | None = None
    bytes: int | None = None
    flags: int | None = None
    cbid: int | None = None
    id: int | None = None
    range_id: int | None = None
    grid: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    source: str | None = None
    metadata: str | None = None
    domain: str | None = None
    name: str | None = None
    awaited_stream: int | None = msgspec.field(default=None, name="stream_id")
    thread_id: int | None = None
    """In a track's name, the thread whose overlapping events the track holds."""


NUMBERS = {*kineto.ARGUMENTS, "bytes", "flags", "cbid", "id", "range_id"}
"""The arguments that go into the column of the same name as they are."""


class _DeviceProperties(msgspec.Struct, rename="camel"):
    id: int = 0
    name: str | None = None
    num_sms: int = 0
    total_global_mem: int = 0
    compute_major: int = 0
    compute_minor: int = 0

    def device(self) -> Device:
        capability = f"{self.compute_major}.{self.compute_minor}" if self.compute_major else ""
        return Device(self.id, self.name or "", self.num_sms, self.total_global_mem, capability)


class _Distributed(msgspec.Struct):
    rank: int | None = None


class _OwnKeys(msgspec.Struct):
    """What an exported trace knew that torch.profiler's conventions have no place for."""

    pid: int | None = None
    start: int | None = None
    end: int | None = None
    finished: bool = True
    worker_threads: frozenset[int] = frozenset()
    health: Health = Health()


class ChromeHeader(msgspec.Struct):
    """The keys beside the events."""

    base_time: Decimal = msgspec.field(default=Decimal(0), name="baseTimeNanoseconds")
    devices: list[_DeviceProperties] | None = msgspec.field(default=None, name="deviceProperties")
    distributed: _Distributed | None = msgspec.field(default=None, name="distributedInfo")
    host_name: str | None = None
    cupti_version: int | float | str | None = None
    cuda_monitor: _OwnKeys | None = None

    def info(self) -> Info:
        own = self.cuda_monitor or _OwnKeys()
        return Info(
            cupti_version=self.cupti_version if isinstance(self.cupti_version, int) else None,
            devices=tuple(properties.device() for properties in self.devices or ()),
            host=self.host_name,
            pid=own.pid,
            rank=self.distributed.rank if self.distributed else None,
            start=own.start,
            end=own.end,
            finished=own.finished,
            worker_threads=own.worker_threads,
        )

    def health(self) -> Health:
        return self.cuda_monitor.health if self.cuda_monitor else Health()


class _Document(ChromeHeader):
    events: list[ChromeEvent] | None = msgspec.field(default=None, name="traceEvents")


# Not strict, so that a number may also be written as 7.0 or "7".
_DOCUMENT = msgspec.json.Decoder(_Document | list[ChromeEvent], strict=False)
_HEADER = msgspec.json.Decoder(ChromeHeader | list[msgspec.Raw], strict=False)
_ARGUMENTS = msgspec.json.Decoder(ChromeArguments | None, strict=False)


def parse(text: bytes) -> tuple[ChromeHeader, list[ChromeEvent] | None]:
    """The header and events of a trace, which may be a bare array of events."""
    parsed = _DOCUMENT.decode(text)
    return (ChromeHeader(), parsed) if isinstance(parsed, list) else (parsed, parsed.events)


def parse_header(text: bytes) -> ChromeHeader:
    """The header alone."""
    parsed = _HEADER.decode(text)
    return parsed if isinstance(parsed, ChromeHeader) else ChromeHeader()


def arguments(events: Sequence[ChromeEvent], *, free_form: bool = False) -> list[ChromeArguments]:
    """Each event's arguments. Where users choose them, any of another type are passed over."""
    nothing = ChromeArguments()
    result = []
    for event in events:
        try:
            result.append(_ARGUMENTS.decode(event.args) or nothing)
        except msgspec.ValidationError as error:
            if not free_form:
                raise msgspec.ValidationError(
                    f"{error} in the arguments of the event at ts {event.ts}"
                ) from error
            result.append(nothing)
    return result
