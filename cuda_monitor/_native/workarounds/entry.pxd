from libc.stdint cimport uint32_t

from cuda_monitor._native.abi cimport CUpti_CallbackData, CUptiResult
from cuda_monitor._native.buffers.queue_state cimport QueueState


cdef void on_driver_call(
    QueueState* queue, uint32_t cbid, const CUpti_CallbackData* call
) noexcept nogil
cdef void on_resource(QueueState* queue, uint32_t cbid, const void* details) noexcept nogil
cdef CUptiResult flush_safely(uint32_t flag) noexcept nogil
cdef void flush_aside(void* decoder) noexcept nogil
