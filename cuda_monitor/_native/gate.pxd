from libc.stdint cimport int64_t, uint32_t

from cuda_monitor.cupti._abi cimport CUpti_CallbackData

ctypedef bint (*IsBusy)(void*) noexcept nogil

cdef void gate_reset() noexcept nogil
cdef void gate_callback(const CUpti_CallbackData* call) noexcept nogil
cdef bint gate_disable(
    const uint32_t* kinds, size_t count, IsBusy is_busy, void* argument, int64_t quiet_ns,
    int64_t patience_ns
) noexcept nogil
cdef void gate_disable_before_launch(
    const uint32_t* kinds, size_t count, size_t* in_use
) noexcept nogil
cdef void gate_retire(size_t* in_use) noexcept nogil
cdef void gate_pause(int64_t patience_ns) noexcept nogil
cdef void gate_resume() noexcept nogil
