"""Captures: CUPTI's raw buffers in a file, to be decoded again without a GPU.

A capture is gzipped JSON. It holds the buffers, each with its layout, and the strings that their
records point to.
"""

from __future__ import annotations

import base64
import ctypes
import gzip
import json
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.cupti._values import parse_layout
from cuda_monitor.recording import selection
from cuda_monitor.recording.batches.builder import SelectionDecoder
from cuda_monitor.tables import Device, Info, Tables


@dataclass(frozen=True)
class Capture:
    """Buffers as CUPTI delivered them."""

    records: str
    cupti_version: int
    device: str
    buffers: Sequence[tuple[bytes, array[int]]]
    strings: dict[int, bytes]

    @classmethod
    def of(
        cls, records: str, version: int, device: str, buffers: Sequence[tuple[bytes, array[int]]]
    ) -> Capture:
        """Capture this process's buffers, while the strings that they point to are alive."""
        pointers = {pointer for buffer in buffers for pointer in _string_pointers(*buffer)}
        strings = {pointer: ctypes.string_at(pointer) for pointer in pointers if pointer}
        return cls(records, version, device, buffers, strings)

    @classmethod
    def read(cls, path: Path) -> Capture:
        saved = json.loads(gzip.decompress(path.read_bytes()))
        saved["buffers"] = [(base64.b64decode(d), array("I", w)) for d, w in saved["buffers"]]
        saved["strings"] = {
            int(at): text.encode("latin-1") for at, text in saved["strings"].items()
        }
        return cls(**saved)

    def write(self, path: Path) -> None:
        saved = {
            **vars(self),
            "buffers": [(base64.b64encode(d).decode(), w.tolist()) for d, w in self.buffers],
            "strings": {at: text.decode("latin-1") for at, text in self.strings.items()},
        }
        path.write_bytes(gzip.compress(json.dumps(saved).encode(), mtime=0))

    def decode(self, kinds: selection.Kinds = "default") -> Tables:
        """Run the buffers through the decoder that live ones go through."""
        decoder = SelectionDecoder(selection.parse(kinds), Budget(sys.maxsize))
        for data, layout in self.buffers:
            decoder.replay(data, layout, self.strings)
        info = Info(self.records, self.cupti_version, devices=(Device(0, self.device),))
        return decoder.take().tables(info)


def _string_pointers(data: bytes, words: array[int]) -> Iterator[int]:
    layouts = parse_layout(words)
    at = 0
    while at < len(data):
        kind = int.from_bytes(data[at : at + 4], sys.byteorder)
        for recipe in FAMILY_OF[kind].columns.values() if kind in FAMILY_OF else ():
            if recipe.read == "string" and recipe.field in layouts[kind].fields:
                offset, size = layouts[kind].fields[recipe.field]
                yield int.from_bytes(data[at + offset : at + offset + size], sys.byteorder)
        at += layouts[kind].size
