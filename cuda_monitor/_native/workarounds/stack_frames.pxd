from libc.stdint cimport uint32_t

from cuda_monitor._native.abi cimport CUpti_CallbackData
from cuda_monitor._native.buffers.queue_state cimport QueueState


cdef void prepare_asking(const QueueState* queue) noexcept
cdef void ask_if_due(
    QueueState* queue, uint32_t cbid, const CUpti_CallbackData* launch
) noexcept nogil
