"""How much of a disk is kept for the job's own files, also by writers that lack the GIL."""

cimport cython

import math
import os

from cuda_monitor._errors import UsageError

cdef extern from "cuda_monitor/_native/system.h" nogil:
    size_t atomic_get "cm_atomic_get" (size_t*)
    void atomic_set "cm_atomic_set" (size_t*, size_t)
    size_t atomic_add "cm_atomic_add" (size_t*, size_t)

cdef extern from "<sys/statvfs.h>" nogil:
    cdef struct DiskUsage "statvfs":
        size_t f_frsize
        size_t f_blocks
        size_t f_bavail

    int fstatvfs(int file, DiskUsage* usage)

RESERVE_VARIABLE = "CUDA_MONITOR_RESERVE_GB"

cdef double LEAST_RESERVE = 1e9
cdef double GREATEST_RESERVE = 250e9


@cython.final
cdef class DiskRoom:
    """What one native writer may take of its disk. `formats/disk.py` does that for Python's."""

    def __cinit__(self):
        chosen = chosen_reserve()
        self.fixed_reserve = -1 if chosen is None else chosen

    cdef bint grant(self, int file, size_t size) noexcept nogil:
        """Whether `size` more bytes may be written to this file."""
        cdef DiskUsage usage
        if fstatvfs(file, &usage) or not usage.f_blocks:  # Some file systems give no figures.
            return True
        cdef size_t room = usage.f_bavail * usage.f_frsize
        cdef size_t most_room = max(atomic_get(&self.most_room), room)
        cdef double reserve = self.fixed_reserve
        atomic_set(&self.most_room, most_room)
        if reserve < 0:
            reserve = default_reserve(
                usage.f_blocks * usage.f_frsize, most_room, atomic_get(&self.granted) + size
            )
        if room < reserve + size:
            return False
        atomic_add(&self.granted, size)
        return True


def chosen_reserve():
    """The reserve in bytes, if the user has set one."""
    text = os.environ.get(RESERVE_VARIABLE)
    if not text:
        return None
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise UsageError(f"{RESERVE_VARIABLE} is a number of gigabytes, such as 20, not {text!r}.")
    return gigabytes * 1e9


cpdef double default_reserve(
    int64_t disk_size, int64_t most_room, int64_t own_bytes
) noexcept nogil:
    """The reserve in bytes otherwise, for a writer that has seen `most_room` and taken some."""
    # A checkpoint's size is not known, but it was meant to fit the room that there was. All the
    # processes of a job see that same room, so together they take a tenth of it.
    cdef double reserve = min(0.9 * most_room, GREATEST_RESERVE)
    # When others have used the room up, our files may go on while they are too small to matter.
    reserve = min(reserve, 100.0 * own_bytes)
    return max(reserve, min(LEAST_RESERVE, 0.1 * disk_size))
