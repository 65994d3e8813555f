from libc.stdint cimport int64_t


cdef void quiesce(int64_t patience_ns) noexcept nogil
