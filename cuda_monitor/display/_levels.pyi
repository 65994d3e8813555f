import numpy as np
from numpy.typing import NDArray

def levels(start: NDArray[np.int64], end: NDArray[np.int64]) -> NDArray[np.int32]: ...
