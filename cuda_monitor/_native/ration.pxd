from libc.stdint cimport uint64_t

from cuda_monitor._native.pool cimport Buffer, Queue


cdef struct Ration:
    size_t applies
    size_t times_spent
    uint64_t serial  # Buffers below this one may hold a graph's records.


cdef void ration_charge(Ration* ration, const Buffer* buffer) noexcept nogil
cdef bint ration_is_spent(const Queue* lent) noexcept nogil
cdef void ration_enforce(Ration* ration, size_t* gating) noexcept nogil
