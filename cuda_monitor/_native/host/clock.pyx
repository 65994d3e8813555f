"""The clock of every time in a trace. CUPTI is given it too.

It counts nanoseconds since the Unix epoch, but does not jump when the wall clock is set. CUPTI
relates the GPU's clock to the host's only once, so a jump would part kernels from their launches.
"""

from libc.stdint cimport INT64_MAX
from libc.stdlib cimport llabs

from cuda_monitor._native.system cimport atomic_set, read_clock

cdef extern from "<time.h>":
    int CLOCK_REALTIME

cdef int64_t SMALLEST_STEP_NS = 100_000  # A smaller difference is the error of the readings.


def now_ns():
    """The time now."""
    return now()


def offset_ns():
    """What is added to the time since boot. It changes only while nothing records."""
    return unix_time_of_boot()


def set_offset(int64_t nanoseconds):
    """Take over the clock of the injected library. Call only while nothing records."""
    atomic_set(&boot_time, nanoseconds)


def address():
    """The address of a native function that returns the time."""
    return <size_t>now


def follow_wall_clock():
    """Take over any step that the wall clock has made. Call only while nothing records."""
    cdef int64_t before, wall, after, narrowest = INT64_MAX, estimate = 0
    for _ in range(5):  # The thread may lose its core between two readings.
        before = read_clock(CLOCK_BOOTTIME)
        wall = read_clock(CLOCK_REALTIME)
        after = read_clock(CLOCK_BOOTTIME)
        if after - before < narrowest:
            narrowest, estimate = after - before, wall - before - (after - before) // 2
    if llabs(estimate - unix_time_of_boot()) > SMALLEST_STEP_NS:
        atomic_set(&boot_time, estimate)


follow_wall_clock()
