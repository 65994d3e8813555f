"""The n-th smallest value in each of many overlapping sets of slices of one array.

This is a query of a wavelet matrix, with one level of it in memory at a time. The values are sorted
stably by one bit after another, from the highest. A slice's values with a 0 in that bit then form a
slice again, as do those with a 1, and counting them tells which of the two holds the wanted value.
So the time depends on the number of slices, and not on their lengths.
"""

from libc.stdint cimport int32_t, int64_t

import numpy as np


def nth_smallest(values, first, stop, const int64_t[::1] bounds, positions):
    """For each set of slices, the values that sorting its own would put at these positions.

    Set `i` has the slices from `bounds[i]` to `bounds[i + 1]`, and a row of `positions`. No value
    may be negative.
    """
    cdef int64_t[::1] current = np.array(values, np.int64)
    cdef int64_t[::1] following = np.empty(len(values), np.int64)
    cdef int32_t[::1] zeros_before = np.zeros(len(values) + 1, np.int32)
    cdef int64_t[:, ::1] remaining = np.array(positions, np.int64, order="C")
    cdef Py_ssize_t count = remaining.shape[1], group, query
    cdef int32_t[:, ::1] firsts = np.tile(first.astype(np.int32), (count, 1))
    cdef int32_t[:, ::1] stops = np.tile(stop.astype(np.int32), (count, 1))
    result = np.zeros(positions.shape, np.int64)
    cdef int64_t[:, ::1] found = result
    cdef int bit
    for bit in reversed(range(int(values.max(initial=0)).bit_length())):
        with nogil:
            _sort_by_bit(current, bit, following, zeros_before)
            for query in range(count):
                for group in range(bounds.shape[0] - 1):
                    found[group, query] |= _narrow(
                        &firsts[query, bounds[group]],
                        &stops[query, bounds[group]],
                        bounds[group + 1] - bounds[group],
                        &remaining[group, query],
                        zeros_before,
                    ) << bit
        current, following = following, current
    return result


cdef void _sort_by_bit(
    const int64_t[::1] values, int bit, int64_t[::1] result, int32_t[::1] zeros_before
) noexcept nogil:
    cdef Py_ssize_t count = values.shape[0], at, ones_before, is_one
    cdef int32_t zeros = 0
    for at in range(count):
        zeros += 1 - ((values[at] >> bit) & 1)
        zeros_before[at + 1] = zeros
    for at in range(count):
        # The bits are as good as random, so the place is chosen by arithmetic and not by a branch.
        is_one, ones_before = (values[at] >> bit) & 1, at - zeros_before[at]
        result[is_one * (zeros + ones_before) + (1 - is_one) * zeros_before[at]] = values[at]


cdef int64_t _narrow(
    int32_t *firsts,
    int32_t *stops,
    int64_t count,
    int64_t *position,
    const int32_t[::1] zeros_before,
) noexcept nogil:
    """Keep the half of each slice that has the wanted value's bit, and return that bit."""
    cdef int32_t all_zeros = zeros_before[zeros_before.shape[0] - 1]
    cdef int64_t zeros = 0, at
    for at in range(count):
        zeros += zeros_before[stops[at]] - zeros_before[firsts[at]]
    if position[0] < zeros:
        for at in range(count):
            firsts[at], stops[at] = zeros_before[firsts[at]], zeros_before[stops[at]]
        return 0
    position[0] -= zeros
    for at in range(count):
        firsts[at] += all_zeros - zeros_before[firsts[at]]
        stops[at] += all_zeros - zeros_before[stops[at]]
    return 1
