"""A buffer's way from the pool to CUPTI and on to the decoders. Nothing here takes the GIL."""

from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport malloc
from libc.string cimport memset

from cuda_monitor._native.decode.decoder cimport Decoder
from cuda_monitor._native.decode.plan cimport FieldLayout, KindLayout
from cuda_monitor._native.buffers.pool cimport (
    DUE,
    UNSEEN,
    pool_acquire,
    pool_release,
    pool_trim,
    list_pop,
    list_push,
    list_remove,
)
from cuda_monitor._native.system cimport (
    atomic_set,
    pthread_atfork,
    pthread_cond_broadcast,
    pthread_cond_init,
    pthread_cond_wait,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    steady,
)
from cuda_monitor._native.buffers.window cimport window_decode
from cuda_monitor._native.abi cimport (
    CUpti_ActivityFieldLayoutEntry,
    CUpti_ActivityRecordLayout,
    CUpti_BufferCallbackCompleteInfo,
)

# Buffer callbacks get no user data, so each queue needs functions of its own.
cdef extern from *:
    """
    static void (*cm_request)(int, uint8_t**, size_t*, size_t*);
    static void (*cm_complete)(int, uint8_t*, size_t, CUpti_BufferCallbackCompleteInfo*);
    #define CM_CALLBACKS(n) \\
        static void cm_request_##n( \\
            uint8_t** data, size_t* size, size_t* most, CUpti_BufferCallbackRequestInfo* info \\
        ) { cm_request(n, data, size, most); } \\
        static void cm_complete_##n( \\
            uint8_t* data, size_t size, size_t filled, CUpti_BufferCallbackCompleteInfo* info \\
        ) { cm_complete(n, data, filled, info); } \\
        static void cm_classic_request_##n(uint8_t** data, size_t* size, size_t* most) \\
            { cm_request(n, data, size, most); } \\
        static void cm_classic_complete_##n( \\
            CUcontext context, uint32_t stream, uint8_t* data, size_t size, size_t filled \\
        ) { cm_complete(n, data, filled, NULL); }
    #define CM_ROW(n) \\
        {cm_request_##n, cm_complete_##n, cm_classic_request_##n, cm_classic_complete_##n},
    #define CM_EACH_QUEUE(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
    CM_EACH_QUEUE(CM_CALLBACKS)
    static void* cm_callbacks[][4] = {CM_EACH_QUEUE(CM_ROW)};
    """
    void (*cm_request)(int, uint8_t**, size_t*, size_t*) noexcept nogil
    void (*cm_complete)(int, uint8_t*, size_t, CUpti_BufferCallbackCompleteInfo*) noexcept nogil
    void* cm_callbacks[QUEUES][4]


cdef QueueState queues[QUEUES]
cdef size_t next_queue
cdef size_t SMALLEST_PORTION = 8 << 10
cdef size_t LARGEST_RECORD = 512
cdef int64_t BRIEF_NS = 40_000_000


cdef QueueState* queue_claim() noexcept nogil:
    """The free queue that has rested longest, or null. Called with the GIL."""
    global next_queue
    cdef QueueState* queue
    for _ in range(QUEUES):
        queue = &queues[next_queue]
        next_queue = (next_queue + 1) % QUEUES
        if not queue.claimed:
            queue.claimed = True
            return queue
    return NULL


cdef dict queue_callbacks(QueueState* queue):
    """The addresses of the buffer callbacks, a pair for each kind of records."""
    cdef void** row = cm_callbacks[queue.index]
    return {
        "v2": (<size_t>row[0], <size_t>row[1]),
        "classic": (<size_t>row[2], <size_t>row[3]),
    }


cdef PoolBuffer* queue_acquire(QueueState* queue) noexcept nogil:
    """A buffer, if any monitor has room for one. A stalled monitor must not starve the rest."""
    cdef size_t limit = queue.fixed_limit
    cdef Window* window = queue.windows
    cdef PoolBuffer* buffer
    while window:
        limit = max(limit, (<Decoder>window.decoder).budget.pool_allowance())
        window = window.next
    buffer = pool_acquire(&queue.pool, limit) if queue.open else NULL
    charge(queue)
    return buffer


cdef void queue_release(QueueState* queue, PoolBuffer* buffer) noexcept nogil:
    pool_release(&queue.pool, buffer)
    queue_trim(queue)


cdef void queue_trim(QueueState* queue) noexcept nogil:
    pool_trim(&queue.pool)
    charge(queue)


cdef void charge(QueueState* queue) noexcept nogil:
    cdef Window* window = queue.windows
    while window:
        atomic_set(&(<Decoder>window.decoder).budget.pool, queue.pool.allocated)
        window = window.next


cdef void submit(QueueState* queue, PoolBuffer* buffer) noexcept nogil:
    list_push(&queue.ready, buffer)
    queue.submitted += 1
    pthread_cond_broadcast(&queue.work)


cdef size_t next_portion(QueueState* queue) noexcept nogil:
    """How many bytes of a shared buffer to lend: as many as will be filled in about 0.1 s.

    On a GPU that never idles, rows wait until their buffer is full.
    """
    cdef int64_t asked_at = steady(), lasted = asked_at - queue.last_lent_at
    if queue.last_lent_at and lasted < BRIEF_NS:
        queue.portion = min(2 * queue.portion, queue.pool.buffer_size)
    elif queue.last_lent_at and lasted > 4 * BRIEF_NS:
        queue.portion = queue.portion // (lasted // (2 * BRIEF_NS))
    queue.follows_full, queue.last_lent_at = queue.last_lent_at != 0, asked_at
    queue.portion = max(queue.portion // SMALLEST_PORTION, 1) * SMALLEST_PORTION
    return queue.portion


cdef void note_unfilled(QueueState* queue, size_t filled) noexcept nogil:
    """A flush took the newest shared buffer back, so how long it lasted tells nothing."""
    queue.last_lent_at = 0
    # CUPTI zeroes all of it, on the launching thread. But the end of a burst is no sign of a lull.
    if filled < queue.portion // 8 and not queue.follows_full:
        queue.portion //= 2


cdef void request(int index, uint8_t** data, size_t* size, size_t* most) noexcept nogil:
    """Lend CUPTI a buffer. Given none, it drops records and counts them."""
    cdef QueueState* queue = &queues[index]
    pthread_mutex_lock(&queue.lock)
    if queue.hooks.on_filled and queue.lent.last:
        queue.hooks.on_filled(queue.lent.last, queue.classic_layout, queue.classic_words)
    cdef PoolBuffer* buffer = queue_acquire(queue)
    data[0], size[0], most[0] = NULL, 0, 0
    if buffer:
        buffer.filled = min(next_portion(queue), buffer.size) if queue.shares else buffer.size
        data[0], size[0], buffer.lent_at = buffer.data, buffer.filled, steady()
        list_push(&queue.lent, buffer)
    elif queue.hooks.on_refused:
        queue.hooks.on_refused()
    pthread_mutex_unlock(&queue.lock)


cdef void complete(
    int index, uint8_t* data, size_t filled, CUpti_BufferCallbackCompleteInfo* info
) noexcept nogil:
    cdef QueueState* queue = &queues[index]
    cdef uint64_t turn
    pthread_mutex_lock(&queue.lock)
    cdef PoolBuffer* buffer = list_remove(&queue.lent, data)
    if buffer:
        if queue.shares and queue.lent.first == NULL and filled + LARGEST_RECORD < buffer.filled:
            note_unfilled(queue, filled)
        buffer.filled = min(filled, buffer.filled)
        buffer.returned_at = steady()
        queue.returned += 1
        if queue.hooks.on_filled:
            queue.hooks.on_filled(buffer, queue.classic_layout, queue.classic_words)
        if info and info.ppRecordLayouts:
            copy_layout(buffer, info)
        queue_submit_calls(queue)  # First, so that no batch has work without its launch call.
        submit(queue, buffer)
        turn = queue.submitted
        while queue.synchronous and queue.open and queue.decoded < turn:
            pthread_cond_wait(&queue.progress, &queue.lock)
    pthread_mutex_unlock(&queue.lock)


cdef inline uint32_t clamped(size_t value) noexcept nogil:
    return min(value, <size_t>0xFFFFFFFFU)


cdef void copy_layout(PoolBuffer* buffer, CUpti_BufferCallbackCompleteInfo* info) noexcept nogil:
    """CUPTI's layouts are valid only during the callback."""
    cdef size_t size = 0, kind, i, step
    cdef CUpti_ActivityRecordLayout* layout
    cdef CUpti_ActivityFieldLayoutEntry* entry
    cdef KindLayout* header
    cdef FieldLayout* fields
    for kind in range(info.numRecordLayouts):
        layout = info.ppRecordLayouts[kind]
        if layout and layout.pEntries:
            size += sizeof(KindLayout) + layout.numFields * sizeof(FieldLayout)
    buffer.layout = <uint32_t*>malloc(size)
    if buffer.layout == NULL:
        return
    buffer.layout_words = size // 4
    header = <KindLayout*>buffer.layout
    for kind in range(info.numRecordLayouts):
        layout = info.ppRecordLayouts[kind]
        if layout and layout.pEntries:
            header[0] = KindLayout(kind, clamped(layout.recordSize), layout.numFields)
            fields = <FieldLayout*>(header + 1)
            entry = layout.pEntries
            for i in range(layout.numFields):
                fields[i] = FieldLayout(
                    entry.fieldId, clamped(entry.offset), clamped(entry.size), 0
                )
                # A newer CUPTI's entries may be longer than the headers say.
                step = max(entry.structSize, sizeof(CUpti_ActivityFieldLayoutEntry))
                entry = <CUpti_ActivityFieldLayoutEntry*>(<char*>entry + step)
            header = <KindLayout*>(fields + layout.numFields)


cdef void queue_submit_calls(QueueState* queue) noexcept nogil:
    if queue.call_log:
        queue.call_log.is_call_log = True
        submit(queue, queue.call_log)
        queue.call_log = NULL


cdef void queue_catch_up(QueueState* queue) noexcept nogil:
    """Wait until all that has come back, and all the calls so far, are decoded."""
    pthread_mutex_lock(&queue.lock)
    queue_submit_calls(queue)
    queue_trim(queue)
    cdef uint64_t turn = queue.submitted
    while queue.decoded < turn:
        pthread_cond_wait(&queue.progress, &queue.lock)
    pthread_mutex_unlock(&queue.lock)


cdef QueueState* queue_with_window(void* decoder) noexcept nogil:
    """The queue that fills this decoder, if any."""
    cdef Window* window
    cdef size_t i
    for i in range(QUEUES):
        pthread_mutex_lock(&queues[i].lock)
        window = queues[i].windows
        while window and window.decoder != decoder:
            window = window.next
        pthread_mutex_unlock(&queues[i].lock)
        if window:
            return &queues[i]
    return NULL


cdef void* queue_decode(void* argument) noexcept nogil:
    """The decoding thread: runs until the queue is closed and nothing is left."""
    cdef QueueState* queue = <QueueState*>argument
    cdef PoolBuffer* buffer
    pthread_mutex_lock(&queue.lock)
    while queue.open or queue.ready.first:
        if queue.ready.first == NULL:
            pthread_cond_wait(&queue.work, &queue.lock)
            continue
        buffer = list_pop(&queue.ready)
        hooks = queue.hooks
        pthread_mutex_unlock(&queue.lock)
        if hooks.before_decoding and not buffer.is_call_log:
            hooks.before_decoding(buffer)
        distribute(queue, buffer)
        pthread_mutex_lock(&queue.lock)
        if buffer.layout:  # The buffer takes the older copy away, to be freed.
            queue.latest_layout, buffer.layout = buffer.layout, queue.latest_layout
            queue.latest_words = buffer.layout_words
        queue_release(queue, buffer)
        queue.decoded += 1
        pthread_cond_broadcast(&queue.progress)
    pthread_mutex_unlock(&queue.lock)
    return NULL


cdef void distribute(QueueState* queue, PoolBuffer* buffer) noexcept nogil:
    cdef const uint32_t* layout = buffer.layout
    cdef size_t words = buffer.layout_words
    if buffer.is_call_log:
        layout, words = queue.call_layout, queue.call_words
    elif queue.classic_words:
        layout, words = queue.classic_layout, queue.classic_words
    pthread_mutex_lock(&queue.decoding)
    cdef Window* window = queue.windows
    while window:
        window_decode(window, buffer, layout, words, UNSEEN, DUE)
        window = window.next
    pthread_mutex_unlock(&queue.decoding)


cdef void reset_queues() noexcept nogil:
    """At import, and in a forked child: there the threads are gone and locks may be held."""
    cdef size_t i
    cdef bint claimed
    for i in range(QUEUES):
        claimed = queues[i].claimed
        memset(&queues[i], 0, sizeof(QueueState))
        queues[i].index, queues[i].claimed = i, claimed
        pthread_mutex_init(&queues[i].decoding, NULL)
        pthread_mutex_init(&queues[i].lock, NULL)
        pthread_cond_init(&queues[i].work, NULL)
        pthread_cond_init(&queues[i].progress, NULL)


cm_request = request
cm_complete = complete
reset_queues()
pthread_atfork(NULL, NULL, reset_queues)
