"""The subscriber callback. It runs the guards and logs API calls, on the program's threads."""

from libc.stdint cimport int64_t, uint32_t

from cuda_monitor._native.workarounds.entry cimport guards_callback, launches_graph
from cuda_monitor._native.buffers.queue_state cimport lane_acquire, lane_submit_calls
from cuda_monitor._native.decode.plan cimport FieldLayout, KindLayout
from cuda_monitor._native.buffers.pool cimport Buffer
from cuda_monitor._native.workarounds.graph_budget cimport ration_enforce, ration_is_spent
from cuda_monitor._native.system cimport (
    ThreadState,
    atomic_get,
    atomic_set,
    forget_thread,
    now,
    pthread_atfork,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    this_thread,
)
from cuda_monitor._native.abi cimport (
    API_FIELD_CBID,
    API_FIELD_CORRELATION_ID,
    API_FIELD_END,
    API_FIELD_KIND,
    API_FIELD_START,
    API_FIELD_THREAD_ID,
    CUPTI_ACTIVITY_KIND_DRIVER,
    CUPTI_ACTIVITY_KIND_RUNTIME,
    CUPTI_API_ENTER,
    CUPTI_CB_DOMAIN_DRIVER_API,
    CUPTI_CB_DOMAIN_RUNTIME_API,
    CUpti_CallbackData,
    CUpti_CallbackDomain,
)


cdef struct Call:
    uint32_t kind
    uint32_t cbid
    int64_t start
    int64_t end
    uint32_t thread_id
    uint32_t correlation_id


cdef struct CallLayout:
    KindLayout kind
    FieldLayout fields[6]


cdef enum:
    THREAD_SLOTS = 512


# The logged call that a thread is in. Each word holds two numbers, but for `start`.
cdef struct OpenCall:
    size_t thread_and_correlation  # 0 if there is none.
    size_t kind_and_cbid
    size_t start
    size_t rest_of_cache_line[5]


cdef OpenCall open_calls[THREAD_SLOTS]  # By thread id. Threads that collide hide each other's.
cdef CallLayout call_layouts[2]
cdef int64_t LONGEST_CALL_NS = 30 * 86_400 * <int64_t>1_000_000_000


def under_way():
    """The calls that have yet to return, and so to be logged, as dicts of their columns."""
    cdef size_t ids, function, start
    calls = []
    for i in range(THREAD_SLOTS):
        ids = atomic_get(&open_calls[i].thread_and_correlation)
        function, start = atomic_get(&open_calls[i].kind_and_cbid), atomic_get(&open_calls[i].start)
        if ids and ids == atomic_get(&open_calls[i].thread_and_correlation):
            calls.append({
                "kind": function >> 32, "cbid": <uint32_t>function, "start": start, "end": now(),
                "thread_id": ids >> 32, "correlation_id": <uint32_t>ids,
            })
    return calls


cdef tuple calls_callback(Lane* lane):
    """Prepare a lane for logged calls. Returns the callback and its user data, as addresses."""
    lane.call_layout, lane.call_words = <uint32_t*>call_layouts, sizeof(call_layouts) // 4
    return <size_t>on_callback, <size_t>lane


cdef void on_callback(
    void* userdata, CUpti_CallbackDomain domain, uint32_t cbid, const void* details
) noexcept nogil:
    cdef Lane* lane = <Lane*>userdata
    cdef bint runtime = domain == CUPTI_CB_DOMAIN_RUNTIME_API
    cdef const CUpti_CallbackData* call = <const CUpti_CallbackData*>details
    if not runtime:
        guards_callback(&lane.guards, domain, cbid, details)
    while atomic_get(&lane.ration.applies) and launches_graph(&lane.guards, domain, cbid):
        if call.callbackSite != CUPTI_API_ENTER or not is_ration_spent(lane):
            break
        ration_enforce(&lane.ration, &lane.guards.gating)
    if (runtime or domain == CUPTI_CB_DOMAIN_DRIVER_API) and atomic_get(&lane.logging_calls):
        log_call(lane, runtime, cbid, call)


cdef bint is_ration_spent(Lane* lane) noexcept nogil:
    pthread_mutex_lock(&lane.lock)
    cdef bint is_spent = ration_is_spent(lane.lent.last)
    pthread_mutex_unlock(&lane.lock)
    return is_spent


cdef void log_call(
    Lane* lane, bint runtime, uint32_t cbid, const CUpti_CallbackData* data
) noexcept nogil:
    """Note an API call, for less than CUPTI's own API records cost."""
    cdef ThreadState* thread = this_thread()
    cdef Call call
    if runtime:
        thread.is_in_runtime = data.callbackSite == CUPTI_API_ENTER
        thread.runtime_call = data.correlationId
    elif thread.is_in_runtime and data.correlationId == thread.runtime_call:
        return  # The driver call that a runtime call makes has the same correlation id.
    cdef OpenCall* slot = &open_calls[thread.id % THREAD_SLOTS]
    call.kind = CUPTI_ACTIVITY_KIND_RUNTIME if runtime else CUPTI_ACTIVITY_KIND_DRIVER
    call.end = now()
    if data.callbackSite == CUPTI_API_ENTER:
        data.correlationData[0] = call.end
        atomic_set(&slot.start, call.end)
        atomic_set(&slot.kind_and_cbid, <size_t>call.kind << 32 | cbid)
        atomic_set(&slot.thread_and_correlation, <size_t>thread.id << 32 | data.correlationId)
        return
    call.start = data.correlationData[0]
    if not call.end - LONGEST_CALL_NS < call.start <= call.end:
        call.start = call.end  # The call began before the callback was enabled.
    call.cbid = cbid
    call.thread_id = thread.id
    call.correlation_id = data.correlationId

    pthread_mutex_lock(&lane.lock)
    if lane.call_log == NULL:
        lane.call_log = lane_acquire(lane)
    cdef Buffer* log = lane.call_log
    if log:
        (<Call*>(log.data + log.filled))[0] = call
        log.filled += sizeof(Call)
        if log.filled + sizeof(Call) > log.size:
            lane_submit_calls(lane)
    else:
        lane.dropped_calls += 1
    pthread_mutex_unlock(&lane.lock)
    atomic_set(&slot.thread_and_correlation, 0)


cdef CallLayout call_layout(uint32_t kind) noexcept:
    cdef Call call
    cdef char* base = <char*>&call
    cdef CallLayout layout
    layout.kind = KindLayout(kind, sizeof(Call), 6)
    layout.fields[0] = FieldLayout(API_FIELD_KIND, <char*>&call.kind - base, 4, 0)
    layout.fields[1] = FieldLayout(API_FIELD_CBID, <char*>&call.cbid - base, 4, 0)
    layout.fields[2] = FieldLayout(API_FIELD_START, <char*>&call.start - base, 8, 0)
    layout.fields[3] = FieldLayout(API_FIELD_END, <char*>&call.end - base, 8, 0)
    layout.fields[4] = FieldLayout(API_FIELD_THREAD_ID, <char*>&call.thread_id - base, 4, 0)
    layout.fields[5] = FieldLayout(
        API_FIELD_CORRELATION_ID, <char*>&call.correlation_id - base, 4, 0
    )
    return layout


call_layouts[0] = call_layout(CUPTI_ACTIVITY_KIND_RUNTIME)
call_layouts[1] = call_layout(CUPTI_ACTIVITY_KIND_DRIVER)
pthread_atfork(NULL, NULL, forget_thread)
