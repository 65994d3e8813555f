from libc.stdint cimport int64_t, uint32_t, uint64_t

from cuda_monitor._native.workarounds.entry cimport Guards
from cuda_monitor._native.buffers.pool cimport Buffer, Pool, Queue
from cuda_monitor._native.workarounds.graph_budget cimport Ration
from cuda_monitor._native.system cimport pthread_cond_t, pthread_mutex_t
from cuda_monitor._native.buffers.window cimport Window

cdef enum:
    LANES = 8


# Lanes are never freed, so a callback that comes late finds a closed lane rather than garbage.
cdef struct Lane:
    Guards guards
    size_t logging_calls
    # Taken first. Held while a buffer is decoded, and to change `windows`.
    pthread_mutex_t decoding
    # Guards all below. Held only briefly, and never while calling CUPTI or Python.
    pthread_mutex_t lock
    pthread_cond_t work
    pthread_cond_t progress
    bint claimed
    bint open
    bint synchronous  # Completion waits for decoding, since records point to short-lived memory.
    bint shares  # All threads write to one buffer, the last that was lent.
    size_t portion  # How much of a shared buffer to lend.
    int64_t last_lent_at
    size_t fixed_limit
    Ration ration
    Window* windows
    Pool pool
    Queue lent   # With CUPTI, oldest first.
    Queue ready  # Waiting to be decoded.
    Buffer* call_log
    size_t dropped_calls
    uint64_t submitted
    uint64_t decoded
    const uint32_t* classic_layout
    size_t classic_words
    const uint32_t* call_layout
    size_t call_words


cdef Lane* lane_claim() noexcept nogil
cdef Buffer* lane_acquire(Lane* lane) noexcept nogil
cdef void lane_submit_calls(Lane* lane) noexcept nogil
cdef void lane_release(Lane* lane, Buffer* buffer) noexcept nogil
cdef void lane_trim(Lane* lane) noexcept nogil
cdef void* lane_decode(void* lane) noexcept nogil
cdef dict lane_callbacks(Lane* lane)
