"""Another profiler in the process, which we know nothing about."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint32, c_void_p

from cuda_monitor.cupti import ActivityKind, _classic, library
from tests.standin.gpu import Gpu

KERNEL = ActivityKind.CONCURRENT_KERNEL


class Rival:
    """Counts kernels. It subscribes when it first starts, and never unsubscribes."""

    def __init__(self):
        library.load()
        self._cupti = Gpu().cupti
        self._handle = c_void_p()
        self._buffer = ctypes.create_string_buffer(1 << 16)
        self._filled = 0
        self._callbacks = (
            CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), c_void_p)(self._request),
            CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)(self._complete),
        )

    def _request(self, buffer, size, most):
        buffer[0], size[0] = ctypes.addressof(self._buffer), len(self._buffer)

    def _complete(self, context, stream, buffer, size, filled):
        assert buffer == ctypes.addressof(self._buffer), "it was given another tool's buffer"
        self._filled += filled

    def start(self):
        if not self._handle:
            assert self._cupti.cuptiSubscribe(ctypes.byref(self._handle), None, None) == 0
        self._cupti.cuptiActivityRegisterCallbacks(*self._callbacks)
        self._cupti.cuptiActivityEnable(KERNEL)

    def stop(self):
        """The number of kernels since `start`."""
        self._cupti.cuptiActivityDisable(KERNEL)
        self._cupti.cuptiActivityFlushAll(1)  # Forced.
        filled, self._filled = self._filled, 0
        return filled // _classic.record_size(KERNEL)
