# distutils: language = c++
"""Counting equal durations, and their statistics.

A GPU's clock ticks coarsely and a program repeats itself, so millions of rows have only thousands
of distinct durations. One pass counts those, and everything else is found from the counts.
"""

cimport cython
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t, uint32_t, uint64_t
from libcpp.algorithm cimport nth_element
from libcpp.vector cimport vector

from cuda_monitor.analysis._prefetch cimport __builtin_prefetch, fetch_ahead

import numpy as np

cdef uint64_t SCATTER = 0x9E3779B97F4A7C15ULL
cdef uint64_t last_seed = 0

cdef enum:
    BLOCK_ROWS = 64
    # A table that is full at this size is emptied, so it never takes more than 32 MB.
    MOST_SLOT_BITS = 21


cdef struct Counted:
    int64_t value
    int32_t group
    uint32_t count  # It is 0 in a free slot.


@cython.final
cdef class _Counter:
    """A hash table of pairs of a group and a value."""

    cdef object memory
    cdef Counted *slots
    cdef int bits
    cdef Py_ssize_t used
    cdef list emptied
    cdef uint64_t seed

    def __cinit__(self):
        # Pairs leave a table in the order of their hashes. If they were counted again with the
        # same hashes, they would all crowd into one end of the new table.
        global last_seed
        self.seed = last_seed = last_seed + SCATTER
        self.emptied = []
        self.allocate(9)

    cdef inline uint64_t hash_of(self, Counted entry) noexcept nogil:
        cdef uint64_t mixed = <uint64_t>entry.value * SCATTER + <uint32_t>entry.group + self.seed
        return (mixed ^ mixed >> 32) * SCATTER

    cdef int allocate(self, int bits) except -1:
        """The memory is numpy's, which asks for huge pages if it is large."""
        cdef int64_t[:, ::1] view = np.zeros((1 << bits, 2), np.int64)
        self.memory, self.slots, self.bits, self.used = view, <Counted *>&view[0, 0], bits, 0

    cdef inline void add(self, Counted entry, uint64_t hashed) noexcept nogil:
        cdef size_t index = hashed >> (64 - self.bits)
        cdef Counted *slot = &self.slots[index]
        while slot.count and (slot.value != entry.value or slot.group != entry.group):
            index = (index + 1) & ((<size_t>1 << self.bits) - 1)
            slot = &self.slots[index]
        self.used += slot.count == 0
        entry.count += slot.count
        slot[0] = entry

    cdef int make_room(self) except -1:
        cdef Counted *old = self.slots
        cdef Py_ssize_t index, size = 1 << self.bits
        if self.bits == MOST_SLOT_BITS:
            self.emptied.append(self.columns())
            return self.allocate(self.bits)
        old_memory = self.memory
        self.allocate(self.bits + 2)
        with nogil:
            for index in range(size):
                if old[index].count:
                    self.add(old[index], self.hash_of(old[index]))
        del old_memory

    cdef tuple columns(self):
        # Writing every slot, and moving on only after a used one, needs no branch but a spare row.
        cdef int32_t[::1] groups = np.empty(self.used + 1, np.int32)
        cdef int64_t[::1] values = np.empty(self.used + 1, np.int64)
        cdef int64_t[::1] counts = np.empty(self.used + 1, np.int64)
        cdef Py_ssize_t index, row = 0
        cdef Counted slot
        with nogil:
            for index in range(1 << self.bits):
                slot = self.slots[index]
                groups[row], values[row], counts[row] = slot.group, slot.value, slot.count
                row += slot.count != 0
        return np.asarray(groups)[:row], np.asarray(values)[:row], np.asarray(counts)[:row]


def count(
    const int64_t[:] start, const int64_t[:] end, const int32_t[:] groups, const int64_t[:] weights
):
    """Pairs of a group and a duration, and the summed weight of the rows with each, as 3 columns.

    The pairs are in no order. If there are over a million, some are listed more than once.
    """
    cdef _Counter counter = _Counter()
    cdef Counted[BLOCK_ROWS] block
    cdef uint64_t[BLOCK_ROWS] hashes
    cdef Py_ssize_t first = 0, size, index, row
    with nogil:
        while first < groups.shape[0]:
            if counter.used > 1 << (counter.bits - 1):
                with gil:
                    counter.make_room()
            # The slots of a whole block are fetched before any of them is needed.
            size = min(BLOCK_ROWS, groups.shape[0] - first)
            for index in range(size):
                row = first + index
                fetch_ahead(&start[row])
                fetch_ahead(&groups[row])
                block[index] = Counted(end[row] - start[row], groups[row], weights[row])
                hashes[index] = counter.hash_of(block[index])
                __builtin_prefetch(&counter.slots[hashes[index] >> (64 - counter.bits)], 0, 3)
            for index in range(size):
                counter.add(block[index], hashes[index])
            first += size
    if not counter.emptied:
        return counter.columns()
    return tuple(map(np.concatenate, zip(*counter.emptied, counter.columns())))


def totals(
    const int64_t[:] start, const int64_t[:] end, const int32_t[::1] groups, Py_ssize_t group_count
):
    """The sum of each group's durations."""
    cdef int64_t[::1] found = np.zeros(group_count, np.int64)
    cdef Py_ssize_t row
    with nogil:
        for row in range(groups.shape[0]):
            found[groups[row]] += end[row] - start[row]
    return np.asarray(found)


cdef struct Repeated:
    int64_t value
    int64_t count


cdef extern from *:
    """
    struct ByValue {
        template <class T> bool operator()(const T &a, const T &b) const {
            return a.value < b.value;
        }
    };
    """
    cdef cppclass ByValue:
        ByValue() noexcept nogil


def describe(
    const int64_t[::1] values,
    const int64_t[::1] counts,
    const int32_t[::1] first,
    const int32_t[::1] stop,
    const int64_t[::1] bounds,
    bint with_quantiles,
):
    """The count, total, minimum, maximum, median and 99th percentile of each group.

    Each value occurs as often as its count says. Group `i` has the values in the slices
    `first:stop` from `bounds[i]` to `bounds[i + 1]`. What is not found is 0.
    """
    cdef Py_ssize_t group_count = bounds.shape[0] - 1, group, index, at
    cdef int64_t[:, ::1] exact = np.zeros((4, group_count), np.int64)
    cdef double[:, ::1] quantiles = np.zeros((2, group_count))
    cdef vector[Repeated] own
    cdef int64_t size, total, least, most
    with nogil:
        for group in range(group_count):
            size, total, least, most = 0, 0, INT64_MAX, INT64_MIN
            own.clear()
            for index in range(bounds[group], bounds[group + 1]):
                for at in range(first[index], stop[index]):
                    size += counts[at]
                    total += counts[at] * values[at]
                    least, most = min(least, values[at]), max(most, values[at])
                    if with_quantiles:
                        own.push_back(Repeated(values[at], counts[at]))
            if size:
                exact[0, group], exact[1, group] = size, total
                exact[2, group], exact[3, group] = least, most
            if not own.empty():
                quantiles[0, group] = _quantile(own.data(), own.size(), 0.5 * (size - 1))
                quantiles[1, group] = _quantile(own.data(), own.size(), 0.99 * (size - 1))
    return (*np.asarray(exact), *np.asarray(quantiles))


cdef double _quantile(Repeated *entries, Py_ssize_t size, double position) noexcept nogil:
    """The value at this position in sorted order, interpolated as `numpy.quantile` does."""
    cdef int64_t left = <int64_t>position, before, above = INT64_MAX
    cdef double fraction = position - left
    cdef Py_ssize_t low = 0, high = size, middle, index
    while True:
        middle = (low + high) // 2
        nth_element(entries + low, entries + middle, entries + high, ByValue())
        before = 0
        for index in range(low, middle):
            before += entries[index].count
        if left < before:
            high, above = middle, entries[middle].value
        elif left >= before + entries[middle].count:
            low, left = middle + 1, left - before - entries[middle].count
        else:
            break
    if fraction == 0 or left + 1 < before + entries[middle].count:
        return entries[middle].value
    for index in range(middle + 1, high):
        above = min(above, entries[index].value)
    return entries[middle].value + fraction * (above - entries[middle].value)
