from typing import Any

import numpy as np
from numpy.typing import NDArray

def count(
    start: NDArray[np.int64],
    end: NDArray[np.int64],
    groups: NDArray[np.int32],
    weights: NDArray[np.int64],
) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]: ...
def totals(
    start: NDArray[np.int64], end: NDArray[np.int64], groups: NDArray[np.int32], group_count: int
) -> NDArray[np.int64]: ...
def describe(
    values: NDArray[np.int64],
    counts: NDArray[np.int64],
    first: NDArray[np.int32],
    stop: NDArray[np.int32],
    bounds: NDArray[np.int64],
    with_quantiles: bool,
) -> tuple[NDArray[Any], ...]: ...
