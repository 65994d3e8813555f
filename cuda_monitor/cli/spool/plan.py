"""The plan: all that the injected library needs to know of the job, and of CUPTI's versions.

It holds entries of the form "key value", which `_native/injection/plan.c` reads. Which CUPTI a
process has is not known here, so the plan covers every one.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from cuda_monitor._native import abi
from cuda_monitor._native.host import call_log, clock
from cuda_monitor._native.host.callback import NVTX_START_CALLBACKS
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.cupti import _calls, library
from cuda_monitor.cupti._enums import ActivityKind
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.cupti._values import parse_layout, split_layout
from cuda_monitor.cupti.quirks import Quirk
from cuda_monitor.recording import process
from cuda_monitor.recording.selection import Selection, parse

VARIABLE = "CUDA_MONITOR_SPOOL_PLAN"
MOST_SPOOLED_BYTES = 512 << 20
"""A process drops records while this much of its spool is unread."""
_ANY_SIZE = (1 << 32) - 1


def selection(settings: Settings) -> Selection:
    """As much of the job's preset as the library can record."""
    preset = "default" if settings.armed and settings.folder is None else settings.kinds[0]
    # Whole graphs can be traced safely only if that begins before any is instantiated.
    begins_late = settings.not_before or settings.profiler_range
    return parse("default" if preset == "full" or (preset == "graph" and begins_late) else preset)


def write(folder: Path, settings: Settings, *, native_stacks: bool) -> Path:
    """Write the plan into the folder of the spools, for the user alone to read."""
    entries = [
        ("folder", folder),
        ("boot_time", clock.offset_ns()),
        ("not_before", int(settings.not_before * 1e9)),
        ("duration", min(int((settings.duration or 0) * 1e9), 1 << 62)),
        ("waits_for_profiler", int(settings.profiler_range)),
        ("has_stacks", int(native_stacks)),
        ("may_hand_over", int(_may_hand_over(settings))),
        ("origin_field", call_log.ORIGIN_FIELD),
        ("nvtx_start_kind", call_log.TABLES["nvtx_starts"][0]),
        ("most_spooled_bytes", MOST_SPOOLED_BYTES),
        *(("variable", name) for name in (*process.RANK_VARIABLES, *process.SIZE_VARIABLES)),
        *((quirk.name, f"{quirk.first} {quirk.last}") for quirk in Quirk),
        *_what_to_record(selection(settings)),
    ]
    if not settings.known_problem:
        entries.append(("cupti", library.load().path))
    if settings.folder is None and settings.armed:
        entries.append(("is_armed", 1))
    elif settings.folder is None:
        refusal = "always-on recording without --output needs a Python that has this package"
        entries.append(("refusal", refusal))
    path = folder / "plan"
    path.touch(0o600)
    path.write_bytes(b"".join(os.fsencode(f"{key} {value}\0") for key, value in entries))
    return path


def has_stacks(folder: Path) -> bool:
    """Whether the plan in this folder asks for native stacks."""
    return b"\0has_stacks 1\0" in (folder / "plan").read_bytes()


def _may_hand_over(settings: Settings) -> bool:
    """Whether the library may record a Python until its agent can start."""
    is_partial = settings.armed or settings.not_before or settings.profiler_range
    # Tracing graphs whole can leave the agent without their nodes: see `Quirk.GRAPH_MODE_STICKS`.
    return not (
        is_partial or settings.watch or ActivityKind.GRAPH_TRACE in selection(settings).kinds
    )


def _what_to_record(chosen: Selection) -> Iterator[tuple[str, object]]:
    # Peer copies come with the other copies. Enabling them as well slows every graph node.
    enabled = chosen.kinds - {ActivityKind.MEMCPY2, *_calls.DOMAINS}
    has_calls, has_ranges = "api_calls" in chosen.tables, "ranges" in chosen.instruments
    numbers: dict[str, Iterable[int]] = {
        "kind": sorted(enabled),
        "known_kind": ActivityKind,
        "runtime_call": _calls.logged(ActivityKind.RUNTIME) if has_calls else (),
        "driver_call": _calls.logged(ActivityKind.DRIVER) if has_calls else (),
        "gpu_work": _calls.gpu_work(),
        "kernel_launch": _calls.kernel_launches(),
        "instantiation": _calls.instantiations(),
        "nvtx_start": NVTX_START_CALLBACKS if has_ranges else (),
    }
    yield from ((key, int(number)) for key, each in numbers.items() for number in each)
    for kind in chosen.kinds - _calls.DOMAINS.keys():
        yield from _offsets(kind, chosen.tables[FAMILY_OF[kind].table].columns)


def _offsets(kind: ActivityKind, columns: frozenset[str]) -> Iterator[tuple[str, str]]:
    """Where the library finds strings and times in each version of a kind's struct."""
    family = FAMILY_OF[kind]
    roles = {"start": "time", "end": "time"}
    roles |= {name: "string" for name in columns if family.columns[name].read == "string"}
    if family.table == "kernels":
        roles["correlation_id"] = "correlation"
    # As in `classic_layout`, the size tells the version, and later ones only append members.
    versions = {
        size: parse_layout([kind, size, len(fields) // 4, *fields])[kind].fields
        for its_kind, size, fields in split_layout(abi.classic_structs())
        if its_kind == family.kinds[0]
    }
    spans = [(size, size, fields) for size, fields in versions.items()]
    spans.append((max(versions) + 1, _ANY_SIZE, spans[-1][2]))
    for smallest, largest, fields in spans:
        for name, role in roles.items():
            if name in family.columns and (place := fields.get(family.columns[name].field)):
                yield role, f"{kind:d} {smallest} {largest} {place[0]}"
