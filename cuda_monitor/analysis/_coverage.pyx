# distutils: language = c++
"""How long each device was busy with each mix of activities, in one pass and without copies."""

from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint8_t, uint32_t
from libcpp.algorithm cimport upper_bound
from libcpp.map cimport map

import numpy as np


cdef struct Coverage:
    int64_t first
    # Indexed by a set of activity bits: the time in which any of them ran, and when that last was.
    int64_t covered[8]
    int64_t until[8]


cdef inline void _add(Coverage *device, int64_t start, int64_t end, int activity) noexcept nogil:
    cdef int mix = activity
    if device.first == 0:
        device.first = start
    while mix < 8:
        device.covered[mix] += max(end - max(start, device.until[mix]), 0)
        device.until[mix] = max(device.until[mix], end)
        mix = (mix + 1) | activity  # The next larger set that includes this activity.


def cover(
    const int64_t[:] start,
    const int64_t[:] end,
    const uint32_t[:] device_id,
    const uint32_t[:] name_id,
    const uint8_t[::1] activity_of_name,
    others,
):
    """By device: its first start, its last end, and the time that each set of activities covers.

    The columns are the kernels'. `others` is the rest of the work. Both are in start order.
    """
    cdef const int64_t[:] other_start = others["start"]
    cdef const int64_t[:] other_end = others["end"]
    cdef const uint32_t[:] other_device = others["device_id"]
    cdef const uint8_t[:] other_activity = others["activity"]
    cdef map[uint32_t, Coverage] devices
    cdef Coverage *device = NULL
    cdef Coverage *others_device = NULL
    cdef Py_ssize_t count = start.shape[0], other_count = other_start.shape[0], row, other = 0
    with nogil:
        for row in range(count + 1):
            while other < other_count and (row == count or other_start[other] < start[row]):
                if other == 0 or other_device[other] != other_device[other - 1]:
                    others_device = &devices[other_device[other]]
                _add(others_device, other_start[other], other_end[other], other_activity[other])
                other += 1
            if row < count:
                if name_id[row] >= activity_of_name.shape[0]:
                    raise IndexError("A kernel refers to a name that the trace does not have.")
                if row == 0 or device_id[row] != device_id[row - 1]:
                    device = &devices[device_id[row]]
                _add(device, start[row], end[row], activity_of_name[name_id[row]])
    return {
        entry.first: (entry.second.first, entry.second.until[7], entry.second.covered)
        for entry in devices
    }


def union(const int64_t[:] start, const int64_t[:] end, const uint8_t[:] chosen):
    """The starts and ends of the time that the chosen rows cover. None if they are not in order."""
    edges = np.empty((2, start.shape[0]), np.int64)
    cdef int64_t[::1] opened = edges[0], closed = edges[1]
    cdef Py_ssize_t row, count = 0
    cdef int64_t last = INT64_MIN, reach = INT64_MIN
    with nogil:
        for row in range(start.shape[0]):
            if not chosen[row]:
                continue
            if start[row] < last:
                count = -1
                break
            last = start[row]
            if count == 0 or last > reach:
                opened[count] = last
                count += 1
            closed[count - 1] = reach = max(reach, end[row])
    if count < 0:
        return None
    return edges[:, :count] if 2 * count > start.shape[0] else edges[:, :count].copy()


def cover_within(work, activities, const int64_t[:] opened, const int64_t[:] closed):
    """For each of three sets of activities, how much of some disjoint intervals its work covers.

    The work and the intervals are in start order.
    """
    cdef const int64_t[:] start = work["start"]
    cdef const int64_t[:] end = work["end"]
    cdef const uint8_t[:] activity = work["activity"]
    cdef uint8_t[3] mixes = activities
    cdef int64_t[3] covered = [0, 0, 0], until = [0, 0, 0]
    cdef Py_ssize_t[3] cursors = [0, 0, 0]
    cdef Py_ssize_t row, mix, at
    cdef int64_t since
    with nogil:
        for row in range(start.shape[0]):
            for mix in range(3):
                if not activity[row] & mixes[mix]:
                    continue
                since, until[mix] = max(start[row], until[mix]), max(end[row], until[mix])
                at = cursors[mix]
                while at < closed.shape[0]:
                    covered[mix] += max(min(until[mix], closed[at]) - max(since, opened[at]), 0)
                    if closed[at] > until[mix]:
                        break
                    at += 1
                cursors[mix] = at
    return covered


def meet(
    const int64_t[::1] opened,
    const int64_t[::1] closed,
    const int64_t[:] start,
    const int64_t[:] end,
):
    """Which rows, each with its end, hold any time of some disjoint intervals in start order."""
    result = np.zeros(start.shape[0], np.bool_)
    cdef uint8_t[::1] found = result.view(np.uint8)
    cdef Py_ssize_t row, at, count = closed.shape[0]
    # For a row that starts from `low` until `high`, the next interval to close opens at `opening`.
    cdef int64_t low = 0, high = 0, opening = 0
    if count == 0:
        return result
    cdef int64_t *ends = <int64_t *>&closed[0]
    with nogil:
        for row in range(start.shape[0]):
            if not low <= start[row] < high:
                at = upper_bound(ends, ends + count, start[row]) - ends
                low = closed[at - 1] if at else INT64_MIN
                high = closed[at] if at < count else INT64_MAX
                opening = opened[at] if at < count else INT64_MAX
            found[row] = end[row] >= opening
    return result
