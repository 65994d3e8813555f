"""The records that our subscriber callback writes, on the program's threads.

They go into pool buffers with a layout of their own, and through the same decoder as CUPTI's. To
add a column, add it to the record's struct and to its layout at the end of this file.
"""

from libc.stdint cimport uint8_t
from libc.string cimport memcpy
from posix.unistd cimport getpid

from cuda_monitor._native cimport abi
from cuda_monitor._native.buffers.pool cimport PoolBuffer
from cuda_monitor._native.buffers.queue_state cimport QUEUES, queue_acquire, queue_submit_calls
from cuda_monitor._native.host.clock cimport now
from cuda_monitor._native.host.thread_state cimport CollectiveCall, this_thread
from cuda_monitor._native.origins.current cimport current_origin
from cuda_monitor._native.system cimport (
    atomic_get,
    atomic_set,
    prefetch_to_write,
    pthread_mutex_lock,
    pthread_mutex_unlock,
)

from array import array

cdef extern from "cupti_driver_cbid.h":
    enum:
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx


cdef enum:
    THREAD_SLOTS = 512
    LARGEST_RECORD = 64
    # A logged call has the kind of CUPTI's own record of it. These are clear of CUPTI's kinds.
    STACK_FRAME = 122
    COLLECTIVE_LAUNCH = 123
    OPERATOR_CALL = 124
    TENSOR_EVENT = 125
    MARKED_REPLAY = 126
    NVTX_START = 127


cdef struct LoggedCall:
    uint32_t kind
    uint32_t cbid
    int64_t start
    int64_t end
    uint32_t thread_id
    uint32_t correlation_id
    uint32_t origin
    uint32_t process_id
    uint32_t result


cdef struct OperatorCall:
    uint32_t kind
    uint32_t thread_id
    int64_t start
    int64_t end
    uint32_t name_id  # These two are texts of the tree of origins.
    uint32_t inputs_id
    uint32_t operator_count


cdef struct TensorEvent:
    uint32_t kind
    uint32_t device
    int64_t time
    uint64_t address
    int64_t size
    int64_t allocated
    int64_t reserved
    uint32_t origin


cdef struct CollectiveLaunch:
    uint32_t kind
    uint32_t correlation_id
    int64_t time
    uint64_t sequence
    CollectiveCall call


cdef struct MarkedReplay:
    uint32_t kind
    uint32_t correlation_id
    int64_t launched
    uint64_t graph
    uint32_t graph_id
    uint32_t suspicion


cdef struct StackFrame:
    uint32_t kind
    uint32_t correlation_id
    uint64_t size  # So wide that the next record is aligned.


cdef struct NvtxStart:
    uint32_t kind
    uint64_t id


# The logged call that a thread is in. Two numbers share a word so that they change together.
cdef struct OpenCall:
    size_t thread_and_correlation  # 0 if there is none.
    size_t kind_and_cbid
    size_t start
    size_t origin
    size_t rest_of_cache_line[4]


cdef OpenCall open_calls[THREAD_SLOTS]  # By thread id. Threads that collide hide each other's.
cdef int64_t LONGEST_CALL_NS = 30 * 86_400 * <int64_t>1_000_000_000
cdef const uint32_t* layout
cdef size_t layout_words
cdef size_t process_id
cdef size_t torch_event_queues[QUEUES]  # The address of each queue that wants them, or 0.

ORIGIN_FIELD = 1000
"""The field id of a logged call's origin. It is clear of CUPTI's."""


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
                "origin_id": atomic_get(&open_calls[i].origin),
            })
    return calls


cdef void prepare_call_log(QueueState* queue) noexcept nogil:
    atomic_set(&process_id, getpid())
    queue.call_layout, queue.call_words = layout, layout_words


cdef void log_call(
    QueueState* queue, bint is_runtime, uint32_t cbid, const CUpti_CallbackData* data
) noexcept nogil:
    """Call at the entry and the exit of an API call. It costs less than CUPTI's API records."""
    cdef ThreadState* thread = this_thread()
    cdef LoggedCall call
    if thread.is_in_own_call:
        return
    if not is_runtime and cbid in (
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx
    ):
        thread.latest_launch = data.correlationId
    if is_runtime:
        thread.runtime_calls[queue.index] = (
            data.correlationId if data.callbackSite == abi.CUPTI_API_ENTER else 0
        )
    elif data.correlationId and data.correlationId == thread.runtime_calls[queue.index]:
        return  # The driver call that a runtime call makes has the same correlation id.
    cdef OpenCall* slot = &open_calls[thread.id % THREAD_SLOTS]
    call.kind = abi.CUPTI_ACTIVITY_KIND_RUNTIME if is_runtime else abi.CUPTI_ACTIVITY_KIND_DRIVER
    call.end = now()
    if data.callbackSite == abi.CUPTI_API_ENTER:
        # Another core has read that memory last, so fetching it would hold up the exit.
        prefetch_to_write(thread.log_position)
        prefetch_to_write(thread.log_position + sizeof(call))
        data.correlationData[0] = call.end
        thread.call_origin = current_origin(thread, False)
        atomic_set(&slot.origin, thread.call_origin)
        atomic_set(&slot.start, call.end)
        atomic_set(&slot.kind_and_cbid, <size_t>call.kind << 32 | cbid)
        atomic_set(&slot.thread_and_correlation, <size_t>thread.id << 32 | data.correlationId)
        return
    call.start = data.correlationData[0]
    if not call.end - LONGEST_CALL_NS < call.start <= call.end:
        call.start = call.end  # The call began before the callback was enabled.
        thread.call_origin = 0
    call.origin = thread.call_origin
    call.cbid = cbid
    call.process_id = atomic_get(&process_id)
    call.result = (<const uint32_t*>data.functionReturnValue)[0] if data.functionReturnValue else 0
    call.thread_id = thread.id
    call.correlation_id = data.correlationId
    thread.log_position = append(queue, &call, sizeof(call))
    atomic_set(&slot.thread_and_correlation, 0)


cdef void log_marked_replay(
    QueueState* queue, uint32_t correlation_id, uint32_t graph_id, size_t graph, uint32_t suspicion
) noexcept nogil:
    cdef MarkedReplay replay = MarkedReplay(
        MARKED_REPLAY, correlation_id, now(), graph, graph_id, suspicion
    )
    append(queue, &replay, sizeof(replay))


cdef void log_stack_frame(QueueState* queue, uint32_t correlation_id, size_t size) noexcept nogil:
    cdef StackFrame frame = StackFrame(STACK_FRAME, correlation_id, size)
    append(queue, &frame, sizeof(frame))


cdef void log_nvtx_start(QueueState* queue, uint64_t range_id) noexcept nogil:
    cdef NvtxStart start = NvtxStart(NVTX_START, range_id)
    append(queue, &start, sizeof(start))


cdef void log_torch_events(QueueState* queue, bint on) noexcept nogil:
    """Whether this queue gets operators, tensors and collectives, which bypass CUPTI."""
    atomic_set(&torch_event_queues[queue.index], <size_t>queue if on else 0)


cdef void log_operator(const OpenOperator* opened) noexcept nogil:
    cdef ThreadState* thread = this_thread()
    cdef OperatorCall call = OperatorCall(
        OPERATOR_CALL, thread.id, opened.start, now(), opened.name_id, opened.inputs_id,
        thread.unlogged_operators
    )
    thread.unlogged_operators = 0
    append_torch_event(&call, sizeof(call))


cdef void log_tensor(
    uint64_t address, int64_t size, int64_t allocated, int64_t reserved, uint32_t device,
    uint32_t origin
) noexcept nogil:
    cdef TensorEvent event = TensorEvent(
        TENSOR_EVENT, device, now(), address, size, allocated, reserved, origin
    )
    append_torch_event(&event, sizeof(event))


cdef void log_collective(const ThreadState* thread) noexcept nogil:
    cdef CollectiveLaunch launch = CollectiveLaunch(
        COLLECTIVE_LAUNCH, thread.latest_launch, now(), thread.collective_sequence,
        thread.collective
    )
    append_torch_event(&launch, sizeof(launch))


cdef void append_torch_event(const void* record, size_t size) noexcept nogil:
    cdef size_t i, queue
    for i in range(QUEUES):
        queue = atomic_get(&torch_event_queues[i])
        if queue:
            append(<QueueState*>queue, record, size)


cdef inline uint8_t* append(QueueState* queue, const void* record, size_t size) noexcept nogil:
    """Returns where the next record is likely to go."""
    cdef uint8_t* end = NULL
    pthread_mutex_lock(&queue.lock)
    if queue.call_log == NULL:
        queue.call_log = queue_acquire(queue)
    cdef PoolBuffer* log = queue.call_log
    if log:
        memcpy(log.data + log.filled, record, size)
        log.filled += size
        end = log.data + log.filled
        if log.filled + LARGEST_RECORD > log.size:
            queue_submit_calls(queue)
    else:
        queue.dropped_calls += 1
    pthread_mutex_unlock(&queue.lock)
    return end


cdef tuple member(void* record, void* field, size_t size):
    """A field's offset and size."""
    return <char*>field - <char*>record, size


cdef list kind_layout(uint32_t kind, size_t size, dict fields):
    """The words of one kind's layout, from each field id's offset and size. See `plan.pxd`."""
    words = [kind, size, len(fields)]
    for field, place in fields.items():
        words += [field, *place, 0]
    return words


TABLES = {
    "marked_replays": (MARKED_REPLAY, (
        ("launched", "<i8"), ("graph", "<u8"), ("correlation_id", "<u8"), ("graph_id", "<u4"),
        ("suspicion", "<u4"),
    )),
    "stack_frames": (STACK_FRAME, (("correlation_id", "<u4"), ("bytes", "<u8"))),
    "nvtx_starts": (NVTX_START, (("id", "<u8"),)),
    "operators": (OPERATOR_CALL, (
        ("start", "<i8"), ("end", "<i8"), ("thread_id", "<u8"), ("name_id", "<u4"),
        ("inputs_id", "<u4"), ("operator_count", "<u4"),
    )),
    "tensors": (TENSOR_EVENT, (
        ("timestamp", "<i8"), ("address", "<u8"), ("bytes", "<i8"), ("allocated_bytes", "<i8"),
        ("reserved_bytes", "<i8"), ("device_id", "<u4"), ("origin_id", "<u4"),
    )),
    "collectives": (COLLECTIVE_LAUNCH, (
        ("timestamp", "<i8"), ("correlation_id", "<u8"), ("sequence", "<u8"),
        ("input_bytes", "<u8"), ("output_bytes", "<u8"), ("group", "<u8"), ("group_size", "<u4"),
        ("operation", "<u4"),
    )),
}
"""The tables of what is not an API call: a kind, and columns whose field id is their position."""


cdef bytes whole_layout():
    cdef LoggedCall call
    cdef MarkedReplay replay
    cdef StackFrame frame
    cdef NvtxStart start
    cdef OperatorCall operator
    cdef TensorEvent tensor
    cdef CollectiveLaunch launch
    call_fields = {
        abi.API_FIELD_KIND: member(&call, &call.kind, 4),
        abi.API_FIELD_CBID: member(&call, &call.cbid, 4),
        abi.API_FIELD_START: member(&call, &call.start, 8),
        abi.API_FIELD_END: member(&call, &call.end, 8),
        abi.API_FIELD_THREAD_ID: member(&call, &call.thread_id, 4),
        abi.API_FIELD_CORRELATION_ID: member(&call, &call.correlation_id, 4),
        abi.API_FIELD_PROCESS_ID: member(&call, &call.process_id, 4),
        abi.API_FIELD_RETURN_VALUE: member(&call, &call.result, 4),
        ORIGIN_FIELD: member(&call, &call.origin, 4),
    }
    operator_fields = [
        member(&operator, &operator.start, 8),
        member(&operator, &operator.end, 8),
        member(&operator, &operator.thread_id, 4),
        member(&operator, &operator.name_id, 4),
        member(&operator, &operator.inputs_id, 4),
        member(&operator, &operator.operator_count, 4),
    ]
    tensor_fields = [
        member(&tensor, &tensor.time, 8),
        member(&tensor, &tensor.address, 8),
        member(&tensor, &tensor.size, 8),
        member(&tensor, &tensor.allocated, 8),
        member(&tensor, &tensor.reserved, 8),
        member(&tensor, &tensor.device, 4),
        member(&tensor, &tensor.origin, 4),
    ]
    collective_fields = [
        member(&launch, &launch.time, 8),
        member(&launch, &launch.correlation_id, 4),
        member(&launch, &launch.sequence, 8),
        member(&launch, &launch.call.input_bytes, 8),
        member(&launch, &launch.call.output_bytes, 8),
        member(&launch, &launch.call.group, 8),
        member(&launch, &launch.call.group_size, 4),
        member(&launch, &launch.call.operation, 4),
    ]
    replay_fields = [
        member(&replay, &replay.launched, 8),
        member(&replay, &replay.graph, 8),
        member(&replay, &replay.correlation_id, 4),
        member(&replay, &replay.graph_id, 4),
        member(&replay, &replay.suspicion, 4),
    ]
    frame_fields = [member(&frame, &frame.correlation_id, 4), member(&frame, &frame.size, 8)]
    return array("I", [
        *kind_layout(abi.CUPTI_ACTIVITY_KIND_RUNTIME, sizeof(call), call_fields),
        *kind_layout(abi.CUPTI_ACTIVITY_KIND_DRIVER, sizeof(call), call_fields),
        *kind_layout(MARKED_REPLAY, sizeof(replay), dict(enumerate(replay_fields))),
        *kind_layout(STACK_FRAME, sizeof(frame), dict(enumerate(frame_fields))),
        *kind_layout(NVTX_START, sizeof(start), {0: member(&start, &start.id, 8)}),
        *kind_layout(OPERATOR_CALL, sizeof(operator), dict(enumerate(operator_fields))),
        *kind_layout(TENSOR_EVENT, sizeof(tensor), dict(enumerate(tensor_fields))),
        *kind_layout(COLLECTIVE_LAUNCH, sizeof(launch), dict(enumerate(collective_fields))),
    ]).tobytes()


cdef bytes layout_owner = whole_layout()
layout, layout_words = <const uint32_t*><const char*>layout_owner, len(layout_owner) // 4
