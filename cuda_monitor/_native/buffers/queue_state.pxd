from libc.stdint cimport int64_t, uint32_t, uint64_t

from cuda_monitor._native.buffers.pool cimport PoolBuffer, Pool, BufferList
from cuda_monitor._native.system cimport pthread_cond_t, pthread_mutex_t
from cuda_monitor._native.buffers.window cimport Window

cdef enum:
    QUEUES = 8


# Ways for a workaround to follow the buffers. Each may be null.
cdef struct QueueHooks:
    # With the lock held: CUPTI has moved on from this buffer, or has returned it.
    void (*on_filled)(const PoolBuffer*, const uint32_t* layout, size_t words) noexcept nogil
    # With the lock held: CUPTI was refused a buffer, and so drops a record.
    void (*on_refused)() noexcept nogil
    # On the decoding thread, with no lock held.
    void (*before_decoding)(const PoolBuffer*) noexcept nogil


# These are never freed, so a callback that comes late finds a closed queue rather than garbage.
cdef struct QueueState:
    size_t index  # Which of the QUEUES this is.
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
    int64_t last_looked_at  # For finished records in held buffers. `decoding` guards it.
    bint follows_full  # The last one took over from one that was full, with no flush in between.
    size_t fixed_limit
    QueueHooks hooks
    Window* windows
    Pool pool
    BufferList lent   # With CUPTI, oldest first.
    BufferList ready  # Waiting to be decoded.
    PoolBuffer* call_log
    size_t dropped_calls
    uint64_t returned  # How many buffers CUPTI has given back.
    uint64_t submitted
    uint64_t decoded
    const uint32_t* classic_layout
    size_t classic_words
    uint32_t* latest_layout  # A copy of the last that came with a v2 buffer.
    size_t latest_words
    const uint32_t* call_layout
    size_t call_words


cdef QueueState* queue_claim() noexcept nogil
cdef PoolBuffer* queue_acquire(QueueState* queue) noexcept nogil
cdef void queue_submit_calls(QueueState* queue) noexcept nogil
cdef void queue_release(QueueState* queue, PoolBuffer* buffer) noexcept nogil
cdef void queue_trim(QueueState* queue) noexcept nogil
cdef void queue_catch_up(QueueState* queue) noexcept nogil
cdef QueueState* queue_with_window(void* decoder) noexcept nogil
cdef void* queue_decode(void* queue) noexcept nogil
cdef dict queue_callbacks(QueueState* queue)
