from libc.stdint cimport int64_t

from cuda_monitor._native.system cimport atomic_get, read_clock

cdef extern from "<time.h>":
    int CLOCK_BOOTTIME

cdef size_t boot_time


cdef inline int64_t now() noexcept nogil:
    return read_clock(CLOCK_BOOTTIME) + unix_time_of_boot()


cdef inline int64_t unix_time_of_boot() noexcept nogil:
    return atomic_get(&boot_time)
