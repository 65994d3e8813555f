"""The remedy for `Quirk.HIDDEN_GRAPH_WORK`: tell when a graph replay really ended.

A marker is a one-byte memset of our own memory, put on the stream right after the replay. CUPTI
records it under the replay's correlation id. `recording/instruments/graph_replays.py` takes the
markers out of the trace, and accounts for the time that no node covers.

Nothing can be asked of an instantiated graph, so one is marked unless we saw it being made without
conditional nodes, or enough of its replays have shown no hidden work.
"""

from libc.stdint cimport uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from cuda_monitor._native cimport abi
from cuda_monitor._native.host.call_log cimport log_marked_replay
from cuda_monitor._native.system cimport (
    atomic_get,
    atomic_set,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
)
from cuda_monitor._native.workarounds.own_calls cimport may_go_on

cdef extern from "cuda_monitor/_native/driver.h" nogil:
    """
    #define CM_MARKER_CALLS(X) X(cuGraphExecGetFlags) X(cuStreamIsCapturing) X(cuStreamGetCtx) \\
        X(cuThreadExchangeStreamCaptureMode) X(cuMemAlloc) X(cuPointerGetAttribute) \\
        X(cuMemsetD8Async) X(cuGraphGetNodes) X(cuGraphNodeGetType) \\
        X(cuGraphChildGraphNodeGetGraph)
    CM_MARKER_CALLS(CM_DECLARE)
    static void cm_look_up_marker_calls(void) { CM_MARKER_CALLS(CM_LOOK_UP) }
    """
    ctypedef void* CUstream
    ctypedef void* CUgraph
    ctypedef void* CUgraphExec
    ctypedef void* CUgraphNode
    ctypedef unsigned long long CUdeviceptr
    ctypedef unsigned long cuuint64_t
    CUstream CU_STREAM_PER_THREAD
    enum: CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH
    ctypedef enum CUstreamCaptureStatus:
        CU_STREAM_CAPTURE_STATUS_NONE
    ctypedef enum CUstreamCaptureMode:
        CU_STREAM_CAPTURE_MODE_RELAXED
    ctypedef enum CUgraphNodeType:
        CU_GRAPH_NODE_TYPE_GRAPH
        CU_GRAPH_NODE_TYPE_CONDITIONAL
    ctypedef enum CUpointer_attribute:
        CU_POINTER_ATTRIBUTE_BUFFER_ID

    void look_up_calls "cm_look_up_marker_calls" ()
    int get_flags "cm_cuGraphExecGetFlags" (CUgraphExec, cuuint64_t*)
    int get_capture_status "cm_cuStreamIsCapturing" (CUstream, CUstreamCaptureStatus*)
    int get_context "cm_cuStreamGetCtx" (CUstream, abi.CUcontext*)
    int swap_capture_mode "cm_cuThreadExchangeStreamCaptureMode" (CUstreamCaptureMode*)
    int allocate "cm_cuMemAlloc" (CUdeviceptr*, size_t)
    int get_attribute "cm_cuPointerGetAttribute" (void*, CUpointer_attribute, CUdeviceptr)
    int set_bytes "cm_cuMemsetD8Async" (CUdeviceptr, unsigned char, size_t, CUstream)
    int get_nodes "cm_cuGraphGetNodes" (CUgraph, CUgraphNode*, size_t*)
    int get_node_type "cm_cuGraphNodeGetType" (CUgraphNode, CUgraphNodeType*)
    int get_child_graph "cm_cuGraphChildGraphNodeGetGraph" (CUgraphNode, CUgraph*)


cdef enum:
    GRAPH_SLOTS = 1 << 14
    MOST_CONTEXTS = 64


cdef struct MarkerByte:
    abi.CUcontext context
    CUdeviceptr address
    unsigned long long buffer_id


# Each holds a graph's handle, at a place that depends on the handle. A graph that loses its place
# to another is merely marked again.
cdef size_t plain_graphs[GRAPH_SLOTS]
cdef size_t fully_recorded_graphs[GRAPH_SLOTS]
cdef size_t has_device_graphs, has_put_marker
cdef MarkerByte marker_bytes[MOST_CONTEXTS]
cdef pthread_mutex_t lock
cdef bint has_looked_up
pthread_mutex_init(&lock, NULL)


cdef void prepare_markers() noexcept:
    """Call before subscribing. While we were not listening, a handle may have been reused."""
    global has_looked_up
    cdef size_t i
    if not has_looked_up:
        look_up_calls()
        has_looked_up = True
    atomic_set(&has_put_marker, False)
    for i in range(GRAPH_SLOTS):
        if atomic_get(&plain_graphs[i]) or atomic_get(&fully_recorded_graphs[i]):
            atomic_set(&plain_graphs[i], 0)
            atomic_set(&fully_recorded_graphs[i], 0)


cdef bint has_marked() noexcept nogil:
    return atomic_get(&has_put_marker)


cdef void note_instantiation(const CUpti_CallbackData* call, bint may_ask) noexcept nogil:
    """Call at the exit of a call that instantiates a graph. `may_ask` lets it call the driver.

    CUPTI records the conditional bodies of such a graph, but only once they have run. So it still
    gets markers, which tell `stop` how long to wait and supply any missing correlation ids.
    """
    cdef cuuint64_t flags = 0
    if (<const int*>call.functionReturnValue)[0]:
        return
    cdef CUgraphExec handle = (<CUgraphExec**>call.functionParams)[0][0]
    cdef size_t graph = <size_t>handle
    if may_ask and not get_flags(handle, &flags):
        if flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH:
            atomic_set(&has_device_graphs, True)
    cdef bint is_plain = may_ask and lacks_conditional_nodes((<CUgraph*>call.functionParams)[1])
    atomic_set(&fully_recorded_graphs[slot(graph)], graph)
    atomic_set(&plain_graphs[slot(graph)], graph if is_plain else 0)


cdef bint lacks_conditional_nodes(CUgraph graph) noexcept nogil:
    """False too if the driver will not tell."""
    cdef size_t count = 0, i = 0
    cdef CUgraphNodeType node_type
    cdef CUgraph child
    if get_nodes(graph, NULL, &count):
        return False
    if not count:
        return True
    cdef CUgraphNode* nodes = <CUgraphNode*>calloc(count, sizeof(CUgraphNode))
    cdef bint is_plain = nodes != NULL and not get_nodes(graph, nodes, &count)
    while is_plain and i < count:
        if not may_go_on() or get_node_type(nodes[i], &node_type):
            is_plain = False
        elif node_type == CU_GRAPH_NODE_TYPE_CONDITIONAL:
            is_plain = False
        elif node_type == CU_GRAPH_NODE_TYPE_GRAPH:
            is_plain = not get_child_graph(nodes[i], &child) and lacks_conditional_nodes(child)
        i += 1
    free(nodes)
    return is_plain


cdef void note_plain_graph(size_t graph) noexcept nogil:
    atomic_set(&plain_graphs[slot(graph)], graph)


cdef inline size_t slot(size_t graph) noexcept nogil:
    return (graph * 0x9E3779B97F4A7C15ULL >> 32) % GRAPH_SLOTS


cdef void mark_replay(
    QueueState* queue, const CUpti_CallbackData* call, bint per_thread_stream
) noexcept nogil:
    """Call at the exit of a graph launch."""
    cdef size_t graph = (<const size_t*>call.functionParams)[0]
    cdef CUstream stream = (<CUstream*>call.functionParams)[1]
    # Once any graph can be launched from the device, a kernel of any other graph may launch it.
    cdef bint may_launch = atomic_get(&has_device_graphs)
    if atomic_get(&plain_graphs[slot(graph)]) == graph and not may_launch:
        return
    if (<const int*>call.functionReturnValue)[0]:
        return
    if stream == NULL and per_thread_stream:
        stream = CU_STREAM_PER_THREAD
    cdef Suspicion suspicion = UNKNOWN_GRAPH
    if may_launch:
        suspicion = MAY_LAUNCH_GRAPHS
    elif atomic_get(&fully_recorded_graphs[slot(graph)]) == graph:
        suspicion = NO_SUSPICION
    cdef uint32_t graph_id = 0
    cdef CUdeviceptr address = marker_address(stream, call.context)
    if address and may_go_on() and not abi.cuptiGetGraphExecId(<abi.CUgraphExec>graph, &graph_id):
        # The first row is there before the marker can be. The second tells when it was queued.
        log_marked_replay(queue, call.correlationId, graph_id, graph, NO_SUSPICION)
        atomic_set(&has_put_marker, True)
        set_bytes(address, 0, 1, stream)
        log_marked_replay(queue, call.correlationId, graph_id, graph, suspicion)


cdef CUdeviceptr marker_address(CUstream stream, abi.CUcontext context) noexcept nogil:
    """A byte of device memory that a marker on this stream may set. 0 if it cannot have one."""
    cdef CUstreamCaptureStatus status
    cdef abi.CUcontext owner = NULL
    if get_capture_status(stream, &status) or status != CU_STREAM_CAPTURE_STATUS_NONE:
        return 0
    if get_context(stream, &owner) or owner != context:
        return 0
    cdef size_t index = 0
    pthread_mutex_lock(&lock)
    while index < MOST_CONTEXTS - 1 and marker_bytes[index].context not in (context, NULL):
        index += 1
    cdef MarkerByte byte = marker_bytes[index]
    pthread_mutex_unlock(&lock)
    if byte.context != context or not is_still_ours(&byte):
        byte = new_marker_byte(context)
        pthread_mutex_lock(&lock)
        marker_bytes[index] = byte
        pthread_mutex_unlock(&lock)
    return byte.address


cdef bint is_still_ours(const MarkerByte* byte) noexcept nogil:
    """A reset frees a context's memory, and the address may be the program's by now."""
    cdef unsigned long long buffer_id = 0
    if not byte.address:
        return True  # There was no memory to be had, and asking at every launch would be slow.
    if get_attribute(&buffer_id, CU_POINTER_ATTRIBUTE_BUFFER_ID, byte.address):
        return False
    return buffer_id == byte.buffer_id


cdef MarkerByte new_marker_byte(abi.CUcontext context) noexcept nogil:
    # In any other mode, allocating would spoil a capture on another thread.
    cdef CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED
    cdef MarkerByte byte
    memset(&byte, 0, sizeof(byte))
    byte.context = context
    if not swap_capture_mode(&mode):
        if allocate(&byte.address, 1) or get_attribute(
            &byte.buffer_id, CU_POINTER_ATTRIBUTE_BUFFER_ID, byte.address
        ):
            byte.address = 0
        swap_capture_mode(&mode)
    return byte
