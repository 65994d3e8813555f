import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_traces():
    """The folder of torch.profiler traces, which are not part of the project."""
    folder = os.environ.get("CUDA_MONITOR_TEST_TRACES")
    if not folder:
        pytest.skip("CUDA_MONITOR_TEST_TRACES is not set")
    return Path(folder)
