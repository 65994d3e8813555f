"""Ends the tracing of GPU work before CUPTI 12.9 or 13.0.0 can destroy the context.

Those fault or hang the GPU once they have traced 300,000 graph nodes in a process. The driver
cannot tell a launched graph's size, so the bytes of the buffers that took its records stand in.
"""

from libc.stdint cimport uint32_t

from cuda_monitor._native.gate cimport gate_disable_before_launch
from cuda_monitor._native.system cimport atomic_add, atomic_get, atomic_set
from cuda_monitor.cupti cimport _abi as abi

cdef size_t KERNEL_RECORD = 208
cdef size_t ALLOWED = 200_000 * KERNEL_RECORD
cdef size_t spent


cdef void ration_charge(Ration* ration, const Buffer* buffer) noexcept nogil:
    """Count a buffer that has come back, or with null a dropped record. Hold the lane's lock."""
    if buffer == NULL:
        atomic_add(&spent, KERNEL_RECORD if ration.serial else 0)
    elif buffer.serial < ration.serial:
        atomic_add(&spent, buffer.filled)


cdef bint ration_is_spent(const Queue* lent) noexcept nogil:
    """Buffers that CUPTI still has count as full. Hold the lane's lock."""
    cdef size_t total = atomic_get(&spent)
    cdef const Buffer* buffer = lent.first
    while buffer:
        total += buffer.filled
        buffer = buffer.next
    return total > ALLOWED


cdef void ration_enforce(Ration* ration, size_t* gating) noexcept nogil:
    """Call at the entry of a graph launch, before passing the gate."""
    cdef uint32_t kinds[3]
    kinds[0], kinds[1] = abi.CUPTI_ACTIVITY_KIND_MEMCPY, abi.CUPTI_ACTIVITY_KIND_MEMSET
    kinds[2] = abi.CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL
    atomic_set(&ration.applies, False)  # First: a start may be enabling them, and sets it again.
    gate_disable_before_launch(kinds, 3, gating)
    atomic_add(&ration.times_spent, 1)
