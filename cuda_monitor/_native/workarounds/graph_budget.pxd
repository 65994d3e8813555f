from libc.stdint cimport uint32_t, uint64_t

from cuda_monitor._native.buffers.pool cimport Buffer


cdef struct Ration:
    size_t applies
    size_t times_spent
    uint64_t uncounted  # The serial of the first buffer that is yet to be counted.


cdef void ration_charge(Ration* ration, size_t records) noexcept nogil
cdef void ration_charge_buffer(
    Ration* ration, const Buffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil
cdef void ration_charge_forced_flush() noexcept nogil
cdef void ration_renew() noexcept nogil
cdef bint ration_is_spent(const Buffer* filling) noexcept nogil
cdef void ration_enforce(Ration* ration, size_t* gating) noexcept nogil
