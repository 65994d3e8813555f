"""The kept compilations as bytes, from which another process can tell their kernels' sources."""

from __future__ import annotations

import functools
import gzip
import json

from cuda_monitor.recording.compiled.listening import Compilation, by_wrapper
from cuda_monitor.recording.compiled.traced import TracedGraph


def pack() -> bytes:
    """A compressed line of JSON for each. None is encoded twice."""
    compilations = by_wrapper.items()
    for key, kept in compilations:
        if not kept.packed:
            line = json.dumps([key, kept.traced, kept.forward, kept.backward, kept.wrapper])
            kept.packed = gzip.compress(f"{line}\n".encode(), 1, mtime=0)
    return b"".join(kept.packed for _, kept in compilations)


def adopt(packed: bytes) -> None:
    """Keep another process's compilations in place of any others, which may share their keys."""
    by_wrapper.clear()
    for key, compilation in _unpacked(packed):
        by_wrapper.add(key, compilation)


@functools.lru_cache(maxsize=16)
def _unpacked(packed: bytes) -> list[tuple[str, Compilation]]:
    import msgspec  # Here, so that the process that packs them does without it.

    return [
        (key, Compilation(msgspec.convert(traced, TracedGraph), *texts))
        for key, traced, *texts in map(json.loads, gzip.decompress(packed).splitlines())
    ]
