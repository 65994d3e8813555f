"""The columns that CUPTI fills only while an attribute is on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from cuda_monitor._errors import CuptiError, UnavailableError
from cuda_monitor._support import warn
from cuda_monitor.cupti import library
from cuda_monitor.cupti._enums import ActivityAttr
from cuda_monitor.recording.selection import Selection

COLUMN_ATTRIBUTES = {
    ("kernels", "queued"): ActivityAttr.ENABLE_KERNEL_LATENCY_TIMESTAMPS,
    ("kernels", "submitted"): ActivityAttr.ENABLE_KERNEL_LATENCY_TIMESTAMPS,
    ("kernels", "access_policy_window"): ActivityAttr.ENABLE_KERNEL_LAUNCH_ATTRIBUTES,
    ("kernels", "launch_priority"): ActivityAttr.ENABLE_KERNEL_LAUNCH_ATTRIBUTES,
    ("cuda_event", "device_timestamp"): ActivityAttr.ENABLE_CUDA_EVENT_DEVICE_TIMESTAMPS,
    ("memory", "source_id"): ActivityAttr.ENABLE_ALLOCATION_SOURCE_TRACKING,
}

_LATENCY_COLUMNS = {"queued", "submitted"}
_FIRST_WITH_SAFE_LATENCY = 130401
_FIRST_THAT_FILLS_SUBMITTED_IN_V2 = 130500


def fit(selection: Selection, *, is_v2: bool) -> Selection:
    """The selection less the latency columns that this CUPTI mishandles, unless they are named."""
    kernels = selection.tables.get("kernels")
    if kernels is None:
        return selection
    version = library.load().version
    unfit = set(_LATENCY_COLUMNS) if version < _FIRST_WITH_SAFE_LATENCY else set()
    if is_v2 and version < _FIRST_THAT_FILLS_SUBMITTED_IN_V2:
        if "submitted" in kernels.required_columns:
            raise UnavailableError(
                "Before CUPTI 13.5, v2 records with the kernels field submitted never complete."
                " Leave it out, or use a newer CUPTI: `cuda-monitor doctor` says how."
            )
        unfit.add("submitted")
    kernels = replace(kernels, columns=kernels.columns - (unfit - kernels.required_columns))
    return replace(selection, tables={**selection.tables, "kernels": kernels})


def turn_on(selection: Selection, set_attribute: Callable[[ActivityAttr], None]) -> None:
    """Set each attribute that the selection's columns need."""
    kernels = selection.tables.get("kernels")
    is_old = library.load().version < _FIRST_WITH_SAFE_LATENCY
    if is_old and kernels and kernels.columns & _LATENCY_COLUMNS:
        warn(
            "Before 13.4 Update 1, CUPTI can deadlock a launch while it records the kernels"
            " fields queued or submitted. Leave them out, or use a newer CUPTI."
        )
    for (table, column), attribute in COLUMN_ATTRIBUTES.items():
        choice = selection.tables.get(table)
        try:
            if choice is not None and column in choice.columns:
                set_attribute(attribute)
        except CuptiError as error:
            if choice is not None and column in choice.required_columns:
                raise UnavailableError(
                    f"This CUPTI cannot fill the {table} field {column} ({error})."
                    " Leave it out, or use a newer CUPTI."
                ) from error
