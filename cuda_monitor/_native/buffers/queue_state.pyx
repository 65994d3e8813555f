"""A buffer's way from the pool to CUPTI and on to the decoders. Nothing here takes the GIL."""

from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport malloc
from libc.string cimport memset

from cuda_monitor._native.decode.decoder cimport ACTIVITY, CALL_LOG, Decoder
from cuda_monitor._native.decode.plan cimport FieldLayout, KindLayout
from cuda_monitor._native.buffers.pool cimport (
    pool_acquire,
    pool_release,
    pool_trim,
    queue_pop,
    queue_push,
    queue_remove,
)
from cuda_monitor._native.workarounds.graph_budget cimport ration_charge, ration_charge_buffer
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
from cuda_monitor._native.buffers.window cimport Span, window_span
from cuda_monitor._native.abi cimport (
    CUpti_ActivityFieldLayoutEntry,
    CUpti_ActivityRecordLayout,
    CUpti_BufferCallbackCompleteInfo,
)

# Buffer callbacks get no user data, so each lane needs functions of its own.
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
    #define CM_EACH_LANE(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
    CM_EACH_LANE(CM_CALLBACKS)
    static void* cm_callbacks[][4] = {CM_EACH_LANE(CM_ROW)};
    """
    void (*cm_request)(int, uint8_t**, size_t*, size_t*) noexcept nogil
    void (*cm_complete)(int, uint8_t*, size_t, CUpti_BufferCallbackCompleteInfo*) noexcept nogil
    void* cm_callbacks[LANES][4]


cdef Lane lanes[LANES]
cdef size_t next_lane
cdef size_t SMALLEST_PORTION = 8 << 10
cdef size_t LARGEST_RECORD = 512
cdef int64_t BRIEF_NS = 40_000_000


cdef Lane* lane_claim() noexcept nogil:
    """The free lane that has rested longest, or null. Called with the GIL."""
    global next_lane
    cdef Lane* lane
    for _ in range(LANES):
        lane = &lanes[next_lane]
        next_lane = (next_lane + 1) % LANES
        if not lane.claimed:
            lane.claimed = True
            return lane
    return NULL


cdef dict lane_callbacks(Lane* lane):
    """The addresses of the buffer callbacks, a pair for each kind of records."""
    cdef void** row = cm_callbacks[lane - &lanes[0]]
    return {
        "v2": (<size_t>row[0], <size_t>row[1]),
        "classic": (<size_t>row[2], <size_t>row[3]),
    }


cdef Buffer* lane_acquire(Lane* lane) noexcept nogil:
    """A buffer, if the most generous monitor allows one: a stalled one must not starve others."""
    cdef size_t limit = lane.fixed_limit
    cdef Window* window = lane.windows
    cdef Buffer* buffer
    while window:
        limit = max(limit, (<Decoder>window.decoder).budget.pool_allowance())
        window = window.next
    buffer = pool_acquire(&lane.pool, limit) if lane.open else NULL
    charge(lane)
    return buffer


cdef void lane_release(Lane* lane, Buffer* buffer) noexcept nogil:
    pool_release(&lane.pool, buffer)
    lane_trim(lane)


cdef void lane_trim(Lane* lane) noexcept nogil:
    pool_trim(&lane.pool)
    charge(lane)


cdef void charge(Lane* lane) noexcept nogil:
    cdef Window* window = lane.windows
    while window:
        atomic_set(&(<Decoder>window.decoder).budget.pool, lane.pool.allocated)
        window = window.next


cdef void submit(Lane* lane, Buffer* buffer) noexcept nogil:
    queue_push(&lane.ready, buffer)
    lane.submitted += 1
    pthread_cond_broadcast(&lane.work)


cdef size_t next_portion(Lane* lane) noexcept nogil:
    """On a GPU that never idles, rows wait until a shared buffer is full. So fit it to the pace."""
    cdef int64_t asked_at = steady(), lasted = asked_at - lane.last_lent_at
    if lane.last_lent_at and lasted < BRIEF_NS:
        lane.portion = min(2 * lane.portion, lane.pool.buffer_size)
    elif lane.last_lent_at and lasted > 4 * BRIEF_NS:
        lane.portion = lane.portion // (lasted // (2 * BRIEF_NS))
    lane.last_lent_at = asked_at
    lane.portion = max(lane.portion // SMALLEST_PORTION, 1) * SMALLEST_PORTION
    return lane.portion


cdef void note_unfilled(Lane* lane, size_t filled) noexcept nogil:
    """A flush took the newest shared buffer back, so how long it lasted tells nothing."""
    lane.last_lent_at = 0
    if filled < lane.portion // 8:  # CUPTI zeroes all of it, on the launching thread.
        lane.portion //= 2


cdef void request(int index, uint8_t** data, size_t* size, size_t* most) noexcept nogil:
    """Lend CUPTI a buffer. Given none, it drops records and counts them."""
    cdef Lane* lane = &lanes[index]
    pthread_mutex_lock(&lane.lock)
    ration_charge_buffer(&lane.ration, lane.lent.last, lane.classic_layout, lane.classic_words)
    cdef Buffer* buffer = lane_acquire(lane)
    data[0], size[0], most[0] = NULL, 0, 0
    if buffer:
        buffer.filled = min(next_portion(lane), buffer.size) if lane.shares else buffer.size
        data[0], size[0] = buffer.data, buffer.filled
        queue_push(&lane.lent, buffer)
    else:
        ration_charge(&lane.ration, 1)
    pthread_mutex_unlock(&lane.lock)


cdef void complete(
    int index, uint8_t* data, size_t filled, CUpti_BufferCallbackCompleteInfo* info
) noexcept nogil:
    cdef Lane* lane = &lanes[index]
    cdef uint64_t turn
    pthread_mutex_lock(&lane.lock)
    cdef Buffer* buffer = queue_remove(&lane.lent, data)
    if buffer:
        if lane.shares and lane.lent.first == NULL and filled + LARGEST_RECORD < buffer.filled:
            note_unfilled(lane, filled)
        buffer.filled = min(filled, buffer.filled)
        ration_charge_buffer(&lane.ration, buffer, lane.classic_layout, lane.classic_words)
        if info and info.ppRecordLayouts:
            copy_layout(buffer, info)
        lane_submit_calls(lane)  # First, so that no batch has work without its launch call.
        submit(lane, buffer)
        turn = lane.submitted
        while lane.synchronous and lane.open and lane.decoded < turn:
            pthread_cond_wait(&lane.progress, &lane.lock)
    pthread_mutex_unlock(&lane.lock)


cdef inline uint32_t clamped(size_t value) noexcept nogil:
    return min(value, <size_t>0xFFFFFFFFU)


cdef void copy_layout(Buffer* buffer, CUpti_BufferCallbackCompleteInfo* info) noexcept nogil:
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


cdef void lane_submit_calls(Lane* lane) noexcept nogil:
    if lane.call_log:
        lane.call_log.is_call_log = True
        submit(lane, lane.call_log)
        lane.call_log = NULL


cdef void* lane_decode(void* argument) noexcept nogil:
    """The decoding thread: runs until the lane is closed and nothing is left."""
    cdef Lane* lane = <Lane*>argument
    cdef Buffer* buffer
    pthread_mutex_lock(&lane.lock)
    while lane.open or lane.ready.first:
        if lane.ready.first == NULL:
            pthread_cond_wait(&lane.work, &lane.lock)
            continue
        buffer = queue_pop(&lane.ready)
        pthread_mutex_unlock(&lane.lock)
        distribute(lane, buffer)
        pthread_mutex_lock(&lane.lock)
        lane_release(lane, buffer)
        lane.decoded += 1
        pthread_cond_broadcast(&lane.progress)
    pthread_mutex_unlock(&lane.lock)
    return NULL


cdef void distribute(Lane* lane, Buffer* buffer) noexcept nogil:
    cdef const uint32_t* layout = buffer.layout
    cdef size_t words = buffer.layout_words
    cdef Span span
    if buffer.is_call_log:
        layout, words = lane.call_layout, lane.call_words
    elif lane.classic_words:
        layout, words = lane.classic_layout, lane.classic_words
    pthread_mutex_lock(&lane.decoding)
    cdef Window* window = lane.windows
    while window:
        span = window_span(window, buffer, layout, words)
        if span.begin < span.end:
            (<Decoder>window.decoder).decode(
                CALL_LOG if buffer.is_call_log else ACTIVITY, buffer.data + span.begin,
                span.end - span.begin, layout, words
            )
        window = window.next
    pthread_mutex_unlock(&lane.decoding)


cdef void reset_lanes() noexcept nogil:
    """At import, and in a forked child: there the threads are gone and locks may be held."""
    cdef size_t i
    cdef bint claimed
    for i in range(LANES):
        claimed = lanes[i].claimed
        memset(&lanes[i], 0, sizeof(Lane))
        lanes[i].claimed = claimed
        pthread_mutex_init(&lanes[i].decoding, NULL)
        pthread_mutex_init(&lanes[i].lock, NULL)
        pthread_cond_init(&lanes[i].work, NULL)
        pthread_cond_init(&lanes[i].progress, NULL)


cm_request = request
cm_complete = complete
reset_lanes()
pthread_atfork(NULL, NULL, reset_lanes)
