from libc.stdint cimport uint8_t, uint32_t

from cuda_monitor._native.buffers.pool cimport PoolBuffer
from cuda_monitor._native.buffers.queue_state cimport QueueState
from cuda_monitor._native.buffers.window cimport ByteRange


# Finished records fill the first half of `data`, and unfinished ones the second.
cdef struct Copies:
    uint8_t* data
    size_t half
    size_t finished
    size_t unfinished


cdef uint32_t* copy_held_layout(const QueueState* queue, size_t* words) noexcept nogil
cdef bint copy_records(
    const PoolBuffer* buffer, ByteRange span, const uint32_t* layout, size_t words, Copies* copies
) noexcept nogil
cdef void take_finished(QueueState* queue) noexcept nogil
