"""The bytes of a spool, as `_native/injection/spool.c` and `interning.c` write them.

A journal has segments of the same form.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from cuda_monitor.tables import Device

_BATCH_BYTES = 64 << 20


class SegmentQueue:
    """A folder of numbered segments. Reading one deletes it, which gives the process room."""

    def __init__(self, folder: Path, first: int = 0) -> None:
        self._folder, self._next = folder, first

    def has_more(self) -> bool:
        """Whether a segment is waiting."""
        return (self._folder / str(self._next)).exists()

    def take_chunks(self) -> Iterator[tuple[str, bytes]]:
        """The chunks of the segments that are waiting, or of the first of very many."""
        size = 0
        while size < _BATCH_BYTES and self.has_more():
            path = self._folder / str(self._next)
            segment = path.read_bytes()
            path.unlink()
            self._next += 1
            size += len(segment)
            yield from chunks(segment)

    def until_caught_up(self) -> Iterator[None]:
        """Yield for as long as any segment is left of those that are waiting now."""
        count = self._next + len(list(self._folder.glob("[0-9]*")))
        while self._next < count and self.has_more():
            yield


def chunks(segment: bytes) -> Iterator[tuple[str, bytes]]:
    """Each chunk's name and content."""
    at = 0
    while at < len(segment):
        start = segment.index(b"\n", at) + 1
        name, size = segment[at:start].decode().split()
        at = start + int(size)
        yield name, segment[start:at]


def interned(table: bytes, offset: int = 0) -> dict[int, bytes]:
    """The entries by id, of the part of a table that begins at `offset`."""
    entries, at = {}, 0
    while at < len(table):
        size = int.from_bytes(table[at : at + 4], sys.byteorder)
        entries[offset + at + 4] = table[at + 4 : at + 4 + size]
        at += 4 + -size % 4 + size
    return entries


def device(text: str) -> Device:
    """The one that a "device" chunk describes."""
    *numbers, capability, model = text.split(" ", 6)
    number, processors, memory, bandwidth, clock = map(int, numbers)
    return Device(number, model, processors, memory, capability, bandwidth, clock)
