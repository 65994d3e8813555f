from libc.stdint cimport int64_t


cdef int64_t now() noexcept nogil
cdef int64_t unix_time_of_boot() noexcept nogil
