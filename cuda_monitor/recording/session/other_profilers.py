"""Tell whether another tool is using CUPTI, so as never to take its records."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from cuda_monitor._errors import CuptiError, UnavailableError
from cuda_monitor.cupti import _control, _locate, library
from cuda_monitor.recording import torch_profiler

# Part of the name of a library that the tool puts into the process.
_INJECTED = {
    "libToolsInjection": "Nsight Systems",
    "libcuda-injection": "Nsight Compute",
    "libsanitizer-collection": "compute-sanitizer",
}
_FIRST_THAT_LISTS_KINDS = 130200


def require_no_profiler() -> None:
    """Raise if torch.profiler is at work. It may be so without holding a subscription."""
    if torch_profiler.is_active():
        raise _busy("torch.profiler")


def require_idle_holder(refusal: CuptiError) -> None:
    """Raise unless the tool that holds the subscription is recording nothing."""
    if tool := outside_tool() or _other_profiler():
        raise _busy(tool) from refusal
    ours = library.load()
    if ours.earlier_copy:
        raise UnavailableError(
            f"{'torch.profiler' if torch_profiler.has_run() else 'Another tool'} has attached"
            f" {ours.earlier_copy}, and only one copy of libcupti can record. Unset"
            f" CUDA_MONITOR_LIBCUPTI, or load {ours.path} before the framework."
        ) from refusal
    # torch.profiler keeps its subscription for good, and is the only idle holder that we know.
    can_tell = ours.version >= _FIRST_THAT_LISTS_KINDS
    if _control.enabled_kind_count() if can_tell else not torch_profiler.has_run():
        raise _busy(refusal.detail.removesuffix(" holds CUPTI") or "another tool") from refusal


def outside_tool() -> str | None:
    """The NVIDIA tool that launched this process or is attached to it, if any."""
    files = " ".join([*_locate.mapped_files(), os.environ.get("CUDA_INJECTION64_PATH", "")])
    for fragment, tool in _INJECTED.items():
        if fragment in files:
            return tool
    try:
        tracer = Path("/proc/self/status").read_text().partition("TracerPid:")[2].split()[0]
        return "cuda-gdb" if "cuda-gdb" in Path(f"/proc/{tracer}/comm").read_text() else None
    except (OSError, IndexError):
        return None


def _other_profiler() -> str | None:
    jax = getattr(sys.modules.get("jax._src.profiler"), "_profile_state", None)
    if getattr(jax, "profile_session", None) is not None:
        return "jax.profiler"
    proton = getattr(sys.modules.get("triton.profiler.flags"), "flags", None)
    return "Triton's Proton" if getattr(proton, "profiling_on", False) else None


def _busy(tool: str) -> UnavailableError:
    return UnavailableError(
        f"{tool} is using CUPTI in this process, and the two cannot record at once."
        " Start the monitor after it has stopped, or run without it."
    )
