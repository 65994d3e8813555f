from cuda_monitor._native.buffers.queue_state cimport Lane


cdef tuple calls_callback(Lane* lane)
