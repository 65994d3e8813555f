"""The remedy for `Quirk.GRAPH_BUFFER_REUSE`: end the tracing of GPU work before it can do harm.

A context has three device buffers, each of which takes the times of about 101,000 kernels, copies
or memsets. A forced flush moves on to the next one too. A graph launch that gets a buffer in its
second use can fault or hang the GPU. So graphs are traced in the first two alone, which leaves the
third for the launch that crosses the line: its size is unknown.
"""

from libc.stdint cimport uint64_t

from cuda_monitor._native cimport abi
from cuda_monitor._native.buffers.window cimport stride_of
from cuda_monitor._native.system cimport (
    atomic_add,
    atomic_get,
    atomic_set,
    peek,
    pthread_mutex_lock,
    pthread_mutex_unlock,
)
from cuda_monitor._native.workarounds.driver_barrier cimport barrier_isolate, barrier_rejoin

cdef size_t SMALLEST_RECORD = 56  # That of a whole graph.
cdef size_t DEVICE_BUFFER = 101_000
cdef size_t ALLOWED = 200_000
cdef GraphBudget budget
cdef uint64_t first_uncounted  # The serial of a buffer. The queue's lock guards it.


cdef GraphBudget* graph_budget() noexcept nogil:
    return &budget


cdef void charge_dropped_record() noexcept nogil:
    if atomic_get(&budget.applies):
        atomic_add(&budget.spent, 1)


cdef void charge_buffer(
    const PoolBuffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil:
    """Count a buffer's records, unless they have been counted."""
    global first_uncounted
    if buffer.serial < first_uncounted:
        return
    first_uncounted = buffer.serial + 1
    if not atomic_get(&budget.applies) or atomic_get(&budget.spent) > ALLOWED:
        return
    cdef size_t at = 0, records = 0, stride = 1
    while stride and at + 8 <= buffer.filled:
        stride = stride_of(<uint32_t>peek(buffer.data + at, 8), layout, words)
        at += stride
        records += 1
    cdef size_t unread = buffer.filled - min(at, buffer.filled)
    atomic_add(&budget.spent, records + unread // SMALLEST_RECORD)


cdef void charge_forced_flush() noexcept nogil:
    atomic_add(&budget.spent, DEVICE_BUFFER)


cdef void enforce_graph_budget(QueueState* queue, size_t* uses_barrier) noexcept nogil:
    """Call at the entry of a graph launch, after it has passed the barrier."""
    cdef bint is_on
    # A start may enable the kinds again while this launch waits at the barrier, hence the loop.
    while atomic_get(&budget.applies) and is_spent(queue):
        is_on = barrier_isolate(uses_barrier) and atomic_get(&budget.applies)
        atomic_set(&budget.applies, False)
        if is_on:
            # The buffer that CUPTI is filling will not be counted, so spend the rest here.
            atomic_add(&budget.spent, ALLOWED + 1)
            abi.cuptiActivityDisable(abi.CUPTI_ACTIVITY_KIND_MEMCPY)
            abi.cuptiActivityDisable(abi.CUPTI_ACTIVITY_KIND_MEMSET)
            abi.cuptiActivityDisable(abi.CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)  # This one waits.
            abi.cuptiActivityDisable(abi.CUPTI_ACTIVITY_KIND_GRAPH_TRACE)
            atomic_add(&budget.times_enforced, 1)
        barrier_rejoin(uses_barrier)


cdef bint is_spent(QueueState* queue) noexcept nogil:
    """The buffer that CUPTI is filling, if any, counts as full."""
    pthread_mutex_lock(&queue.lock)
    cdef size_t filling = queue.lent.last.filled // SMALLEST_RECORD if queue.lent.last else 0
    cdef size_t spent = atomic_get(&budget.spent) + filling
    pthread_mutex_unlock(&queue.lock)
    return spent > ALLOWED
