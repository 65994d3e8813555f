"""Ends the tracing of GPU work before CUPTI 12.9 or 13.0.0 can destroy the context.

They have three device buffers for a context, each of which takes the times of about 101,000
kernels, copies or memsets. A forced flush moves on to the next one too. A graph launch that gets a
buffer in its second use can fault or hang the GPU. So graphs are traced in the first two alone,
which leaves the third for the launch that crosses the line: its size is unknown.
"""

from libc.stdint cimport uint8_t

from cuda_monitor._native.workarounds.driver_barrier cimport gate_isolate, gate_rejoin
from cuda_monitor._native.system cimport atomic_add, atomic_get, atomic_set, peek
from cuda_monitor._native.buffers.window cimport stride_of
from cuda_monitor._native cimport abi

cdef size_t SMALLEST_RECORD = 56  # That of a whole graph.
cdef uint32_t KIND_BITS = 0xFFFF  # A higher one marks a record as unfinished.
cdef size_t DEVICE_BUFFER = 101_000
cdef size_t ALLOWED = 200_000
cdef size_t spent  # In records, for the whole process.


cdef void ration_charge(Ration* ration, size_t records) noexcept nogil:
    if atomic_get(&ration.applies):
        atomic_add(&spent, records)


cdef void ration_charge_buffer(
    Ration* ration, const Buffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil:
    """Count a buffer's records, once CUPTI has returned it or asks for the next. Hold the lock."""
    if buffer == NULL or buffer.serial < ration.uncounted:
        return
    ration.uncounted = buffer.serial + 1
    if not atomic_get(&ration.applies) or atomic_get(&spent) > ALLOWED:
        return
    cdef size_t at = 0, records = 0, stride = 1
    cdef uint32_t kind
    while stride and at + 8 <= buffer.filled:
        kind = peek(buffer.data + at, 8) & KIND_BITS
        stride = stride_of(<const uint8_t*>&kind, layout, words)
        at += stride
        records += 1
    ration_charge(ration, records + (buffer.filled - min(at, buffer.filled)) // SMALLEST_RECORD)


cdef void ration_charge_forced_flush() noexcept nogil:
    atomic_add(&spent, DEVICE_BUFFER)


cdef void ration_renew() noexcept nogil:
    """Call after finalizing CUPTI, which frees its device buffers."""
    atomic_set(&spent, 0)


cdef bint ration_is_spent(const Buffer* filling) noexcept nogil:
    """The buffer that CUPTI is filling, if any, counts as full. Hold the lane's lock."""
    return atomic_get(&spent) + (filling.filled // SMALLEST_RECORD if filling else 0) > ALLOWED


cdef void ration_enforce(Ration* ration, size_t* gating) noexcept nogil:
    """Call at the entry of a graph launch, after passing the gate."""
    cdef bint is_on = gate_isolate(gating) and atomic_get(&ration.applies)
    atomic_set(&ration.applies, False)
    if is_on:
        atomic_add(&spent, ALLOWED + 1)  # The buffer that CUPTI is filling will not be counted.
        abi.cuptiActivityDisable(abi.CUPTI_ACTIVITY_KIND_MEMCPY)
        abi.cuptiActivityDisable(abi.CUPTI_ACTIVITY_KIND_MEMSET)
        abi.cuptiActivityDisable(abi.CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)  # Waits for the GPU.
        abi.cuptiActivityDisable(abi.CUPTI_ACTIVITY_KIND_GRAPH_TRACE)
        atomic_add(&ration.times_spent, 1)
    gate_rejoin(gating)
