# distutils: language = c++
"""Stacks bars so that none covers another."""

from libc.stdint cimport int32_t, int64_t
from libcpp.queue cimport priority_queue
from libcpp.utility cimport pair

import numpy as np


def levels(const int64_t[:] start, const int64_t[:] end):
    """For bars in start order, the first level that is free: their depth, if they nest."""
    result = np.empty(start.shape[0], np.int32)
    cdef int32_t[::1] found = result
    # These queues give their largest entry first, so they hold negated ends and levels.
    cdef priority_queue[pair[int64_t, int32_t]] taken
    cdef priority_queue[int32_t] free
    cdef Py_ssize_t bar
    with nogil:
        for bar in range(start.shape[0]):
            while not taken.empty() and -taken.top().first <= start[bar]:
                free.push(-taken.top().second)
                taken.pop()
            if free.empty():
                found[bar] = taken.size()
            else:
                found[bar] = -free.top()
                free.pop()
            taken.push(pair[int64_t, int32_t](-max(end[bar], start[bar] + 1), found[bar]))
    return result
