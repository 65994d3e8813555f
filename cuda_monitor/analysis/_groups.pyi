from typing import Any

import numpy as np
from numpy.typing import NDArray

def refine(groups: NDArray[np.int32], column: NDArray[Any]) -> NDArray[np.int64]: ...
def describe(
    start: NDArray[np.int64],
    end: NDArray[np.int64],
    keys: NDArray[np.int32],
    parents: NDArray[np.int32],
    groups: NDArray[np.int32],
    group_count: int,
) -> tuple[NDArray[Any], ...]: ...
def find(
    keys: NDArray[np.uint64], values: NDArray[np.int32], wanted: NDArray[np.uint64]
) -> NDArray[np.int32]: ...
