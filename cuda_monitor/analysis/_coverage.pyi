from typing import Any

import numpy as np
from numpy.typing import NDArray

def cover(
    start: NDArray[np.int64],
    end: NDArray[np.int64],
    device_id: NDArray[np.uint32],
    name_id: NDArray[np.uint32],
    activity_of_name: NDArray[np.uint8],
    others: NDArray[Any],
) -> dict[int, tuple[int, int, list[int]]]: ...
def union(
    start: NDArray[np.int64], end: NDArray[np.int64], chosen: NDArray[np.uint8]
) -> NDArray[np.int64] | None: ...
def cover_within(
    work: NDArray[Any],
    activities: tuple[int, int, int],
    opened: NDArray[np.int64],
    closed: NDArray[np.int64],
) -> list[int]: ...
def meet(
    opened: NDArray[np.int64],
    closed: NDArray[np.int64],
    start: NDArray[np.int64],
    end: NDArray[np.int64],
) -> NDArray[np.bool_]: ...
