from typing import Any

import numpy as np
from numpy.typing import NDArray

def nth_smallest(
    values: NDArray[np.int64],
    first: NDArray[Any],
    stop: NDArray[Any],
    bounds: NDArray[np.int64],
    positions: NDArray[np.int64],
) -> NDArray[np.int64]: ...
