from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

def sections(
    times: NDArray[np.int64],
    thread_ids: NDArray[np.uint64],
    chosen: NDArray[np.int32],
    host_changes: NDArray[Any],
) -> tuple[NDArray[np.int64], NDArray[np.int32], list[tuple[int, int]]]: ...
def runs(
    times: NDArray[np.int64], thread_ids: NDArray[np.uint64], edges: NDArray[np.int64]
) -> NDArray[np.int32]: ...
def has_outer_first(spans: NDArray[Any]) -> bool: ...
def innermost(
    spans: NDArray[Any], times: NDArray[np.int64], thread_ids: NDArray[np.uint64]
) -> NDArray[np.int32]: ...
def slices(
    spans: NDArray[Any],
    times: NDArray[np.int64],
    labels: NDArray[np.int32],
    section_ids: NDArray[np.int32],
    section_threads: NDArray[np.uint64],
    section_hosts: NDArray[np.uint64],
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
def paths(
    spans: NDArray[Any],
    names: Sequence[str],
    times: NDArray[np.int64],
    thread_ids: NDArray[np.uint64],
) -> tuple[NDArray[np.int32], list[str]]: ...
