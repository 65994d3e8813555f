"""Which kernels communicate, and what they do, as far as their names tell."""

from __future__ import annotations

import re
from functools import lru_cache

OTHER = "other"
"""The operation of a kernel that communicates, but whose name does not say how."""
SEND_RECV = "send_recv"

_LIBRARY = re.compile(
    r"(?:^|::|^_Z\D{0,2}\d+)[nr]ccl"  # NCCL and RCCL.
    r"|msccl|nvshmem|rocshmem|_on_stream_kernel"
    r"|symmetric_memory::|^(?:barrier|put_signal|wait_signal)_kernel$"  # PyTorch.
    r"|(?:deep_?ep|dpsk::ep|intranode|internode|pplx).*(?:dispatch|combine|barrier)"
)
_COLLECTIVES = {
    "all_reduce": r"all_?reduce|cross_device_reduce|quick_?reduce",
    "reduce_scatter": r"reduce_?scatter",
    "all_gather": r"all_?gather",
    "all_to_all": r"all_?to_?all|all2all|a2a_?(?:dispatch|combine)",
}
"""Words that make a kernel communication, whichever library it is from."""
_OPERATIONS = {
    **_COLLECTIVES,
    "dispatch": r"dispatch",
    "combine": r"combine",
    SEND_RECV: r"send|recv",
    "broadcast": r"broadcast|bcast",
    "barrier": r"barrier",
    "reduce": r"reduce",
    "gather": r"gather",
    "scatter": r"scatter",
}
_LOCAL_WORK = re.compile(
    r"^triton_(?:poi|red|per|tem|for)_"  # Inductor names a kernel after the operators around it.
    r"|gemm|matmul|copy_in|copy_out|dispatch_layout|[a-z]_(?:pro|epi)logue"
    r"|(?:warp|block)_?all_?reduce|(?:sm|c)all_?(?:reduce|gather)",
    re.IGNORECASE,
)
_WORTH_PARSING = re.compile(
    r"all|reduce|a2a|ccl|shmem|on_stream|barrier|signal|symm|dispatch|combine"
)
"""A quick test that every name of communication passes, and few of a trace's other strings."""
_BEFORE_ARGUMENTS = re.compile(r"(?:void )?((?:\(anonymous namespace\)::|[^<(])*)")


@lru_cache(maxsize=4096)
def kernel_operation(name: str) -> str:
    """What a kernel of this name does, such as `"all_reduce"`, or `""` if it only computes."""
    if not _WORTH_PARSING.search(name[:1000].lower()):
        return ""
    match = _BEFORE_ARGUMENTS.match(name[:1000])
    qualified = match[1].replace("(anonymous namespace)::", "") if match else ""
    function = qualified.rpartition("::")[2]
    if _LOCAL_WORK.search(function):
        return ""
    if _LIBRARY.search(qualified):
        return _first_match(_OPERATIONS, function) or OTHER
    return _first_match(_COLLECTIVES, function)


def call_operation(spelling: str, otherwise: str) -> str:
    """The operation that a framework spells in its own way, such as `"_allgather_base"`."""
    return _first_match(_OPERATIONS, spelling) or otherwise


def bus_factor(operation: str, ranks: int) -> float:
    """The bytes that cross a rank's link for each byte of the message, as nccl-tests counts them.

    It is NaN if that cannot be told.
    """
    if operation in (SEND_RECV, "broadcast", "reduce"):
        return 1.0
    if ranks and operation == "all_reduce":
        return 2 * (ranks - 1) / ranks
    if ranks and operation in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"):
        return (ranks - 1) / ranks
    return float("nan")


def _first_match(patterns: dict[str, str], text: str) -> str:
    lowered = text.lower()
    return next((name for name, pattern in patterns.items() if re.search(pattern, lowered)), "")
