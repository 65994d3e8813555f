"""A checked, typed binding of CUPTI's activity and callback APIs.

Importing it needs no driver: libcupti is opened by the first call. Wherever an enum is expected,
its name, its value and cupti-python's enum of the same meaning are accepted too.
"""

from cuda_monitor.cupti import _enums, library
from cuda_monitor.cupti._control import finalize, flush, result_string, version
from cuda_monitor.cupti._enums import *  # noqa: F403
from cuda_monitor.cupti._subscriber import Subscriber
from cuda_monitor.cupti._values import Buffer, Callback, RecordLayout

__all__ = [
    "Buffer",
    "Callback",
    "RecordLayout",
    "Subscriber",
    "finalize",
    "flush",
    "library",
    "result_string",
    "version",
]
__all__ += _enums.__all__
