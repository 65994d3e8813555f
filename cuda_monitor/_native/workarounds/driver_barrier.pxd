from libc.stdint cimport int64_t, uint32_t

from cuda_monitor._native.abi cimport CUptiResult

ctypedef bint (*IsBusy)(void*) noexcept nogil

cdef void gate_reset() noexcept nogil
cdef void gate_pass(size_t* in_use, bint entering) noexcept nogil
cdef bint gate_disable(
    const uint32_t* kinds, size_t count, IsBusy is_busy, void* argument, int64_t quiet_ns,
    int64_t patience_ns
) noexcept nogil
cdef CUptiResult gate_enable(
    uint32_t kind, size_t* raised, size_t* lowered, int64_t patience_ns
) noexcept nogil
cdef bint gate_isolate(size_t* in_use) noexcept nogil
cdef void gate_rejoin(size_t* in_use) noexcept nogil
cdef void gate_retire(size_t* in_use) noexcept nogil
cdef void gate_pause(int64_t patience_ns) noexcept nogil
cdef void gate_resume() noexcept nogil
