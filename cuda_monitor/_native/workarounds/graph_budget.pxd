from libc.stdint cimport uint32_t

from cuda_monitor._native.buffers.pool cimport PoolBuffer
from cuda_monitor._native.buffers.queue_state cimport QueueState


# There is one for the process, as there is one client of the classic API.
cdef struct GraphBudget:
    size_t applies
    size_t times_enforced
    size_t spent  # In records.


cdef GraphBudget* graph_budget() noexcept nogil
cdef void charge_dropped_record() noexcept nogil
cdef void charge_buffer(
    const PoolBuffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil
cdef void charge_forced_flush() noexcept nogil
cdef void enforce_graph_budget(QueueState* queue, size_t* uses_barrier) noexcept nogil
