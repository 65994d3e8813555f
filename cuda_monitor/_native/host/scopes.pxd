cimport cython
from libc.stdint cimport int64_t, uint32_t

from cuda_monitor._native.buffers.memory cimport Block, Budget

# It is given the name of a table, or "scope_text" or "open_scope", and one row or text.
ctypedef void (*ScopeObserver)(const char* name, const void* data, size_t size) noexcept nogil


@cython.final
cdef class ScopeLog:
    cdef Budget budget
    cdef Block ranges
    cdef Block runs
    cdef dict ids
    cdef size_t string_bytes
    cdef size_t dropped
    cdef int64_t since
    cdef ScopeObserver observer

    cdef observe(self, ScopeObserver observer)
    cdef show_text(self, str text)
    cdef bint intern(self, str text, uint32_t* string_id) except -1
    cdef void append(self, Block* block, const void* row, size_t size) noexcept
