cdef struct Driver:
    int (*get_count)(int*) noexcept nogil
    int (*get_device)(int*, int) noexcept nogil
    int (*get_name)(char*, int, int) noexcept nogil
    int (*get_memory)(size_t*, int) noexcept nogil
    int (*get_attribute)(int*, int, int) noexcept nogil


cdef struct Description:
    char name[256]
    int multiprocessors
    int major
    int minor
    size_t memory_bytes
    size_t memory_bytes_per_s
    size_t clock_hz
    size_t resident_threads


cdef Driver look_up() noexcept nogil
cdef int count(Driver driver) noexcept nogil
cdef Description describe(Driver driver, int ordinal) noexcept nogil
