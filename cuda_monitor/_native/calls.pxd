from cuda_monitor._native.lane cimport Lane


cdef tuple calls_callback(Lane* lane)
