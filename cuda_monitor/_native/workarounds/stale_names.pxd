from libc.stdint cimport uint32_t


cdef void note_name(uint32_t correlation_id, const char* name) noexcept nogil
cdef const char* launched_name(uint32_t correlation_id) noexcept nogil
cdef void begin_using_names() noexcept nogil
cdef void end_using_names() noexcept nogil
