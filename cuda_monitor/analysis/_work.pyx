"""Kernels merged with the other GPU work, in one pass."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

import numpy as np


cdef struct WorkRow:  # As `work.py` lays a row out.
    int64_t start
    int64_t end
    uint64_t graph_node_id
    uint64_t stream_id
    uint64_t correlation_id
    uint32_t device_id
    uint32_t graph_id
    uint32_t name_id
    uint8_t activity


def merge(kernels, const uint8_t[::1] activity_of_name, other_rows):
    """The kernels, given as a mapping of columns, and the other rows together in start order.

    Of rows that begin together, the kernels come first.
    """
    cdef const int64_t[:] start = kernels["start"], end = kernels["end"]
    cdef const uint64_t[:] node = kernels["graph_node_id"], stream = kernels["stream_id"]
    cdef const uint64_t[:] correlation = kernels["correlation_id"]
    cdef const uint32_t[:] device = kernels["device_id"], graph = kernels["graph_id"]
    cdef const uint32_t[:] name = kernels["name_id"]
    result = np.zeros(start.shape[0] + len(other_rows), other_rows.dtype)
    cdef const WorkRow[::1] others = other_rows
    cdef WorkRow[::1] merged = result
    cdef WorkRow *own
    cdef Py_ssize_t row, other = 0
    with nogil:
        for row in range(start.shape[0]):
            while other < others.shape[0] and others[other].start < start[row]:
                merged[row + other] = others[other]
                other += 1
            if name[row] >= activity_of_name.shape[0]:
                raise IndexError("A kernel refers to a name that the trace does not have.")
            own = &merged[row + other]
            own.start, own.end, own.correlation_id = start[row], end[row], correlation[row]
            own.graph_id, own.graph_node_id = graph[row], node[row]
            own.device_id, own.stream_id = device[row], stream[row]
            own.name_id, own.activity = name[row], activity_of_name[name[row]]
        for row in range(other, others.shape[0]):
            merged[start.shape[0] + row] = others[row]
    return result
