"""The words that torch.profiler's traces use, for both reading and writing them."""

from __future__ import annotations

from collections.abc import Callable

from cuda_monitor.analysis.work import graph_name

CATEGORIES = {
    "kernels": "kernel",
    "memcpys": "gpu_memcpy",
    "memsets": "gpu_memset",
    "api_calls": "cuda_runtime",
    "ranges": "user_annotation",
    "synchronization": "cuda_sync",
}
"""Each table's event category. That of any other table is its own name."""

DRIVER_CALL = "cuda_driver"
GPU_SCOPE = "gpu_user_annotation"
BANDWIDTH = "memory bandwidth (GB/s)"

ARGUMENTS = {
    "device_id": "device",
    "context_id": "context",
    "stream_id": "stream",
    "correlation_id": "correlation",
    "registers_per_thread": "registers per thread",
    "graph_id": "graph id",
    "graph_node_id": "graph node id",
}
"""Each column's key among an event's arguments. That of any other column is its own name."""

OMITTED_IF_ZERO = ("graph_id", "graph_node_id")
"""Columns that are left out of the arguments when the trace has no use for them."""

SYNC_NAMES = {
    "event_synchronize": "Event Sync",
    "stream_wait_event": "Stream Wait Event",
    "stream_synchronize": "Stream Sync",
    "context_synchronize": "Context Sync",
}


def words(label: str) -> str:
    """An enum's label as a name has it: `device_static` is `Device Static`."""
    return label.replace("_", " ").title()


def label(name: str) -> str:
    """The reverse of `words`."""
    return name.strip().lower().replace(" ", "_")


def copy_name(copy_kind: str, source: str, destination: str) -> str:
    """A copy's name, such as `Memcpy HtoD (Pinned -> Device)`, from its three labels."""
    direction = copy_kind.upper().replace("TO", "to") if len(copy_kind) == 4 else words(copy_kind)
    return f"Memcpy {direction} ({words(source)} -> {words(destination)})"


def memset_name(memory_kind: str) -> str:
    """A memset's name, such as `Memset (Device)`."""
    return "Memset" if memory_kind == "unknown" else f"Memset ({words(memory_kind)})"


def overhead_label(name: str) -> str:
    """The label of the overhead with this name, which leaves out CUPTI's own."""
    text = label(name)
    return f"cupti_{text}" if text in ("buffer_flush", "instrumentation", "resource") else text


NAMES: dict[str, tuple[tuple[str, ...], Callable[..., str]]] = {
    "memcpys": (("copy_kind", "src_kind", "dst_kind"), copy_name),
    "memsets": (("memory_kind",), memset_name),
    "graph_trace": (("graph_id",), graph_name),
    "overhead": (("overhead_kind",), lambda kind: words(kind.removeprefix("cupti_"))),
    "synchronization": (("type",), lambda kind: SYNC_NAMES.get(kind, "Sync")),
}
"""For tables without names: the columns that an event's name is made from, and how."""
