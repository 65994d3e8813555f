"""Arms the triggers as Python starts, then makes way for any other `sitecustomize`.

Python of any version must be able to run this file.
"""

import os
import sys


def _arm():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    try:
        if sys.hexversion >= 0x030B0000:
            __import__("_cuda_monitor_triggers").install()
    finally:
        sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]


_arm()

# If there is no other one, `site` ignores the ImportError, just as it would have without us.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
