from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

def merge(
    kernels: Mapping[str, NDArray[Any]],
    activity_of_name: NDArray[np.uint8],
    other_rows: NDArray[Any],
) -> NDArray[Any]: ...
