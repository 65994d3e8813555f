import numpy as np
from numpy.typing import NDArray

def assign(
    start: NDArray[np.int64],
    end: NDArray[np.int64],
    track: NDArray[np.uint32],
    holds: NDArray[np.uint8],
    track_count: int,
) -> NDArray[np.uint32]: ...
