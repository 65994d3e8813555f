# distutils: language = c++
"""Spreads a track's events over lanes, so that each lane's events nest or follow one another."""

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libcpp.pair cimport pair
from libcpp.queue cimport priority_queue
from libcpp.vector cimport vector

import numpy as np

# The negated time at which a lane becomes free, and the lane. A heap gives its greatest item first,
# so that is the lane that is free soonest.
ctypedef pair[int64_t, uint32_t] Busy


def assign(
    const int64_t[:] start,
    const int64_t[:] end,
    const uint32_t[:] track,
    const uint8_t[:] holds,
    Py_ssize_t track_count,
):
    """Each event's lane. Events come by start, longest first; only one that `holds` has children.

    Lane 0 takes whatever fits it. An event that would cross one there goes to a further lane.
    """
    result = np.zeros(start.shape[0], np.uint32)
    cdef uint32_t[::1] lane = result
    cdef vector[vector[Py_ssize_t]] stacks = vector[vector[Py_ssize_t]](track_count)
    cdef vector[priority_queue[Busy]] heaps = vector[priority_queue[Busy]](track_count)
    cdef vector[Py_ssize_t]* stack
    cdef priority_queue[Busy]* heap
    cdef Py_ssize_t i
    with nogil:
        for i in range(start.shape[0]):
            stack = &stacks[track[i]]
            while not stack.empty() and end[stack.back()] <= start[i]:
                stack.pop_back()
            if stack.empty() or (holds[stack.back()] and end[i] <= end[stack.back()]):
                stack.push_back(i)
                continue
            heap = &heaps[track[i]]
            if not heap.empty() and -heap.top().first <= start[i]:
                lane[i] = heap.top().second
                heap.pop()
            else:
                lane[i] = heap.size() + 1
            heap.push(Busy(-end[i], lane[i]))
    return result
