"""How much of a disk is kept for the job's own files. Writers that lack the GIL can ask too."""

from posix.stat cimport fstat, struct_stat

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

cdef enum:
    MAX_DISKS = 64

cdef struct Disk:
    size_t key  # Its device number plus one.
    size_t most_room
    size_t granted

RESERVE_VARIABLE = "CUDA_MONITOR_RESERVE_GB"

cdef double LEAST_RESERVE = 1e9
cdef double GREATEST_RESERVE = 250e9

cdef Disk disks[MAX_DISKS]
cdef size_t disks_seen
cdef size_t chosen_reserve  # It is 0 unless the user has set one, and then that plus one.


def read_chosen_reserve():
    """Take the reserve from the environment, if the user has set one. Call before writing."""
    text = os.environ.get(RESERVE_VARIABLE)
    try:
        gigabytes = float(text or 0)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise UsageError(f"{RESERVE_VARIABLE} is a number of gigabytes, such as 20, not {text!r}.")
    atomic_set(&chosen_reserve, int(min(gigabytes * 1e9, 1e19)) + 1 if text else 0)


def claim(size_t device, size_t disk_size, size_t room, size_t size):
    """None if `size` more bytes may be written to a disk. Otherwise the reserve in their way."""
    cdef double reserve
    return None if grant(device, disk_size, room, size, &reserve) else reserve


cdef bint may_write(int file, size_t size) noexcept nogil:
    """The same for the disk of an open file."""
    cdef DiskUsage usage
    cdef struct_stat status
    cdef double reserve
    if fstatvfs(file, &usage) or fstat(file, &status):
        return False
    cdef size_t unit = usage.f_frsize
    return grant(status.st_dev, usage.f_blocks * unit, usage.f_bavail * unit, size, &reserve)


cdef bint grant(
    size_t device, size_t disk_size, size_t room, size_t size, double* reserve
) noexcept nogil:
    if not disk_size:  # Some file systems, such as mounts of an object store, give no figures.
        return True
    cdef Disk* disk = disk_of(device)
    cdef size_t most_room = max(atomic_get(&disk.most_room), room)
    cdef size_t chosen = atomic_get(&chosen_reserve)
    atomic_set(&disk.most_room, most_room)
    if chosen:
        reserve[0] = chosen - 1
    else:
        reserve[0] = default_reserve(disk_size, most_room, atomic_get(&disk.granted) + size)
    if room < reserve[0] + size:
        return False
    atomic_add(&disk.granted, size)
    return True


cdef Disk* disk_of(size_t device) noexcept nogil:
    """It takes no lock, for the sake of forks. Past `MAX_DISKS`, the oldest is forgotten."""
    cdef size_t i
    for i in range(MAX_DISKS):
        if atomic_get(&disks[i].key) == device + 1:
            return &disks[i]
    cdef Disk* disk = &disks[(atomic_add(&disks_seen, 1) - 1) % MAX_DISKS]
    atomic_set(&disk.most_room, 0)
    atomic_set(&disk.granted, 0)
    atomic_set(&disk.key, device + 1)
    return disk


cdef double default_reserve(double disk_size, double most_room, double own_bytes) noexcept nogil:
    # A checkpoint's size is not known, but it was meant to fit the room that there was. All the
    # processes of a job see that same room, so together they take a tenth of it.
    cdef double reserve = min(0.9 * most_room, GREATEST_RESERVE)
    # When others have used the room up, our files may go on while they are too small to matter.
    reserve = min(reserve, 100 * own_bytes)
    return max(reserve, min(LEAST_RESERVE, 0.1 * disk_size))
