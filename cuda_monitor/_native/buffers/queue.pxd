cimport cython
from libc.stdint cimport uint64_t

from cuda_monitor._native.buffers.pool cimport PoolBuffer
from cuda_monitor._native.buffers.queue_state cimport QueueState
from cuda_monitor._native.buffers.window cimport Window, WindowEdge
from cuda_monitor._native.decode.decoder cimport Decoder
from cuda_monitor._native.system cimport pthread_t


@cython.final
cdef class BufferQueue:
    cdef QueueState* queue
    cdef pthread_t thread
    cdef bint decodes
    cdef bytes classic_layout
    cdef WindowEdge watched
    cdef uint64_t checksum, progress
    cdef readonly dict callbacks

    cdef QueueState* live(self) except NULL
    cdef QueueState* locked(self) except NULL
    cdef Window** find(self, Decoder decoder) noexcept
    cdef QueueState* lock_windows(self) except NULL
    cdef void unlock_windows(self) noexcept
    cdef bint has_progressed(self, const PoolBuffer* buffer) noexcept


cdef PoolBuffer* oldest_with_records(QueueState* queue) noexcept nogil
