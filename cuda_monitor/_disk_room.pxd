cdef bint may_write(int file, size_t size) noexcept nogil
