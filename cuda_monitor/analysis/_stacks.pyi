from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

def sweep(
    spans: NDArray[Any],
    workers: Iterable[int],
    times: NDArray[np.int64],
    thread_ids: NDArray[np.uint64],
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
