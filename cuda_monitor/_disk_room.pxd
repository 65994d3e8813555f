cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class DiskRoom:
    cdef double fixed_reserve  # It is negative unless the user has set one.
    cdef size_t most_room
    cdef size_t granted

    cdef bint grant(self, int file, size_t size) noexcept nogil


cpdef double default_reserve(int64_t disk_size, int64_t most_room, int64_t own_bytes) noexcept nogil
