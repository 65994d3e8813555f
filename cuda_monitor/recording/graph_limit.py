"""Whether CUPTI can destroy the context by tracing graphs: see `_native/ration.pyx`."""

from __future__ import annotations

from contextlib import suppress

from cuda_monitor._errors import CuptiError
from cuda_monitor.cupti import _classic, library
from cuda_monitor.cupti._enums import ActivityAttr
from cuda_monitor.recording import process

REASON = (
    "CUPTI 12.9 and 13.0.0 can destroy the CUDA context if they go on tracing graphs. Start the"
    " first monitor before CUDA is initialised, or use CUPTI 12.8, or 13.0 Update 1 and newer"
)

_VERSIONS = (27, 28, 130000)
_is_lifted = False


def applies() -> bool:
    """Whether the limit holds in this process."""
    return library.load().version in _VERSIONS and not _is_lifted


def lift() -> None:
    """Have CUPTI keep its device buffers in pinned host memory, where they are sound.

    A context keeps the kind that it first had, so this is in vain once there may be one. The
    setting is never undone, for the contexts that are made between monitors. But finalizing CUPTI
    may undo it, so call this for each new source.
    """
    global _is_lifted
    if _is_lifted or (applies() and not process.devices()):
        was_lifted, _is_lifted = _is_lifted, False
        with suppress(CuptiError):  # Confidential computing has no such memory.
            was_set = _classic.swap_attribute(ActivityAttr.MEM_ALLOCATION_TYPE_HOST_PINNED, True)
            _is_lifted = bool(was_lifted and was_set) or not process.devices()
