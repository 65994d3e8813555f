from libc.stdint cimport uint32_t, uint64_t

from cuda_monitor._native.host.thread_state cimport ThreadState


cdef uint32_t current_origin(ThreadState* thread, bint with_scopes) noexcept nogil
cdef uint64_t note_scope(str name) noexcept
