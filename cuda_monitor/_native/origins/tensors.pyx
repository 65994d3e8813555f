"""Hears PyTorch's CUDA allocator, by taking the place of the function that it reports events to."""

from libc.stdint cimport int8_t, int64_t

from cuda_monitor._native.host.call_log cimport log_tensor
from cuda_monitor._native.host.import_table cimport Redirection, redirect_imports
from cuda_monitor._native.host.thread_state cimport this_thread
from cuda_monitor._native.origins.current cimport current_origin
from cuda_monitor._native.system cimport atomic_get, atomic_set


cdef struct TorchDevice:
    int8_t kind
    int8_t index


ctypedef void (*Report)(void*, int64_t, size_t, size_t, TorchDevice) noexcept nogil

REPORT_FUNCTION = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
"""The name encodes the arguments' types, so a PyTorch that has it takes those of `Report`."""

cdef size_t original, is_on


def intercept(size_t function):
    """Redirect the allocator's calls to the function at this address. False if it makes none."""
    cdef bytes name = REPORT_FUNCTION.encode()
    cdef Redirection redirection = Redirection(name, <void*>report)
    atomic_set(&original, function)
    return redirect_imports(b"libc10_cuda.so", NULL, &redirection, 1) != 0


def turn(bint on):
    """Whether the events are logged."""
    atomic_set(&is_on, on)


cdef void report(
    void* address, int64_t size, size_t allocated, size_t reserved, TorchDevice device
) noexcept nogil:
    if atomic_get(&is_on):
        log_tensor(
            <size_t>address, size, allocated, reserved, device.index,
            current_origin(this_thread(), False) if size > 0 else 0
        )
    (<Report>atomic_get(&original))(address, size, allocated, reserved, device)
