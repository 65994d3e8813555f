# distutils: language = c++
"""Grouping in linear time, where numpy would have to sort."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libcpp.map cimport map
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from cuda_monitor.analysis._prefetch cimport fetch_ahead

import numpy as np

ctypedef fused integer:
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    int32_t
    int64_t

cdef uint64_t SCATTER = 0x9E3779B97F4A7C15ULL


cdef struct GroupSlot:
    uint64_t value
    int32_t old_group
    int32_t number  # That of the new group plus one, or 0 in a free slot.


@cython.final
cdef class _Numbering:
    """Numbers pairs of a group and a value in the order in which they first appear."""

    cdef vector[GroupSlot] slots
    cdef vector[int64_t] firsts
    cdef int shift

    def __cinit__(self):
        self.slots.resize(256)
        self.shift = 64 - 8

    cdef inline GroupSlot* find(self, int32_t old_group, uint64_t value) noexcept nogil:
        cdef uint64_t mixed = (value ^ value >> 32) * SCATTER + <uint64_t>old_group
        cdef size_t index = (mixed ^ mixed >> 32) * SCATTER >> self.shift
        cdef GroupSlot* slot = &self.slots[index]
        while slot.number and (slot.value != value or slot.old_group != old_group):
            index = (index + 1) & (self.slots.size() - 1)
            slot = &self.slots[index]
        return slot

    cdef inline int number(self, int32_t old_group, uint64_t value, int64_t row) except -1 nogil:
        cdef GroupSlot* slot = self.find(old_group, value)
        if slot.number:
            return slot.number - 1
        self.firsts.push_back(row)
        slot[0] = GroupSlot(value, old_group, self.firsts.size())
        # A sparse table spares the mispredicted probes. A large one waits for memory anyway.
        if self.firsts.size() * (8 if self.shift > 64 - 16 else 2) > self.slots.size():
            self.grow()
        return self.firsts.size() - 1

    cdef int grow(self) except -1 nogil:
        cdef vector[GroupSlot] old
        old.swap(self.slots)
        self.slots.resize(2 * old.size())
        self.shift -= 1
        for slot in old:
            if slot.number:
                self.find(slot.old_group, slot.value)[0] = slot

    cdef first_rows(self):
        if self.firsts.empty():
            return np.empty(0, np.int64)
        return np.array(<int64_t[:self.firsts.size()]>self.firsts.data())


def refine(int32_t[::1] groups, const integer[:] column):
    """Split `groups`, in place, by the values of `column`. Return each new group's first row."""
    cdef _Numbering numbering = _Numbering()
    cdef Py_ssize_t row
    cdef int32_t old_group = -1, new_group = 0
    cdef integer value = 0
    with nogil:
        for row in range(groups.shape[0]):
            if groups[row] != old_group or column[row] != value:
                old_group, value = groups[row], column[row]
                new_group = numbering.number(old_group, value, row)
            groups[row] = new_group
    return numbering.first_rows()


def first_rows(const integer[:] column):
    """The first row with each distinct value."""
    cdef _Numbering numbering = _Numbering()
    cdef Py_ssize_t row
    with nogil:
        for row in range(column.shape[0]):
            fetch_ahead(&column[row])
            if row == 0 or column[row] != column[row - 1]:
                numbering.number(0, column[row], row)
    return numbering.first_rows()


def order_by(const int32_t[::1] keys, Py_ssize_t key_count):
    """The rows in the order of their keys, stably, without those of key -1, and their keys."""
    cdef int32_t[::1] cursors = np.zeros(key_count + 1, np.int32)
    cdef Py_ssize_t row, key
    with nogil:
        for row in range(keys.shape[0]):
            if keys[row] >= 0:
                cursors[keys[row] + 1] += 1
        for key in range(key_count):
            cursors[key + 1] += cursors[key]
    cdef int32_t[::1] order = np.empty(cursors[key_count], np.int32)
    cdef int32_t[::1] ordered_keys = np.empty(cursors[key_count], np.int32)
    with nogil:
        for row in range(keys.shape[0]):
            key = keys[row]
            if key >= 0:
                order[cursors[key]], ordered_keys[cursors[key]] = row, key
                cursors[key] += 1
    return np.asarray(order), np.asarray(ordered_keys)


def durations(const int64_t[:] start, const int64_t[:] end, const int32_t[::1] rows):
    """`(end - start)[rows]`, without the two temporary arrays that numpy would make."""
    cdef int64_t[::1] result = np.empty(rows.shape[0], np.int64)
    cdef Py_ssize_t index
    with nogil:
        for index in range(rows.shape[0]):
            result[index] = end[rows[index]] - start[rows[index]]
    return np.asarray(result)


def pick(const integer[:] values, const int32_t[:] indices, integer[::1] found, integer missing):
    """Fill `found` with the value at each index, or with `missing` for a negative index."""
    cdef Py_ssize_t row, index
    with nogil:
        for row in range(indices.shape[0]):
            index = indices[row]
            if index >= values.shape[0]:
                raise IndexError(f"There is no value {index} among {values.shape[0]}.")
            found[row] = values[index] if index >= 0 else missing


def first_largest(const uint32_t[:] keys, const int64_t[:] values):
    """For each distinct key, its first row, and its first row with its largest value."""
    cdef map[uint32_t, pair[int64_t, int64_t]] found
    cdef pair[int64_t, int64_t] *own = NULL
    cdef Py_ssize_t row
    with nogil:
        for row in range(keys.shape[0]):
            if row == 0 or keys[row] != keys[row - 1]:
                if not found.count(keys[row]):
                    found[keys[row]] = pair[int64_t, int64_t](row, row)
                own = &found[keys[row]]
            if values[row] > values[own.second]:
                own.second = row
    return found


def is_rising(const uint64_t[:] values):
    """Whether each value is greater than the one before."""
    cdef Py_ssize_t row = 1
    with nogil:
        while row < values.shape[0] and values[row - 1] < values[row]:
            row += 1
    return row >= values.shape[0]


cdef enum:
    NEARBY = 64


def find(const uint64_t[:] keys, const uint64_t[:] wanted):
    """For each wanted key, the position of the first of the sorted `keys` that equals it.

    The result is -1 for a key that is not there, and for the key 0, which stands for no id.
    Each search begins near the last one's result, so nearly sorted queries take linear time.
    """
    result = np.empty(wanted.shape[0], np.int32)
    cdef int32_t[::1] found = result
    cdef Py_ssize_t count = keys.shape[0], at = 0, near = 0, row, low, high, step
    cdef uint64_t key
    with nogil:
        for row in range(wanted.shape[0]):
            key = wanted[row]
            if row % 8 == 0:  # Searches that begin at one place need not wait for one another.
                near = max(at - NEARBY // 2, 0)
            if at + 1 < count and keys[at + 1] == key and keys[at] != key:
                at += 1
            elif near + NEARBY < count and keys[near] < key <= keys[near + NEARBY]:
                at, step = near, NEARBY // 2
                while step:
                    at += step * (keys[at + step] < key)
                    step //= 2
                at += 1
            else:
                low, high, step = at - 1, at, 1
                while high < count and keys[high] < key:
                    low, high, step = high, min(high + step, count), step * 2
                while low >= 0 and keys[low] >= key:
                    low, high, step = max(low - step, -1), low, step * 2
                while high - low > 1:
                    at = (low + high) // 2
                    if keys[at] < key:
                        low = at
                    else:
                        high = at
                at = high
            found[row] = at if key and at < count and keys[at] == key else -1
    return result
