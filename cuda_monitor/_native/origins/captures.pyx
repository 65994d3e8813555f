# distutils: language = c++
"""The origin of each graph node: where it was captured, or added to its graph.

A node's id has its graph's id in the high half, and its position in the low half. Instantiating a
graph clones its nodes, and the records of a replay have the ids of those clones.
"""

from cython.operator cimport dereference, predecrement, preincrement
from libc.stdint cimport INT64_MAX
from libc.stdlib cimport malloc
from libcpp.map cimport map as ordered_map
from libcpp.utility cimport pair

from cuda_monitor._native cimport abi
from cuda_monitor._native.host.clock cimport now
from cuda_monitor._native.host.thread_state cimport CollectiveCall, ThreadState, this_thread
from cuda_monitor._native.origins cimport tree
from cuda_monitor._native.origins.containers cimport put
from cuda_monitor._native.origins.current cimport current_origin
from cuda_monitor._native.origins.scope_history cimport on_nvtx_call

cdef extern from "cupti_callbacks.h":
    enum:
        CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED
        CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED
    ctypedef struct CUpti_ResourceData:
        void* resourceDescriptor
    ctypedef struct CUpti_GraphData:
        abi.CUgraphNode node
        abi.CUgraphNode originalNode

RESOURCE_CALLBACKS = (CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED)
DRIVER_CALLBACKS = (
    CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate,
    CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate_v2,
)


cdef enum:
    MOST_LABELS = 1 << 19


cdef struct NodeLabel:
    uint32_t origin
    uint32_t collective  # The text of a `CollectiveCall`, if NCCL added the node.
    bint was_read


ctypedef pair[uint64_t, int64_t] NodeAndTime
ctypedef ordered_map[NodeAndTime, NodeLabel] NodeLabels

cdef NodeLabels* labels = new NodeLabels()
cdef size_t changes


def callback_address():
    """A subscriber callback that does nothing but follow captures."""
    return <size_t>follow_captures


cdef void follow_captures(
    void* userdata, abi.CUpti_CallbackDomain domain, uint32_t cbid, const void* details
) noexcept nogil:
    cdef const abi.CUpti_CallbackData* call = <const abi.CUpti_CallbackData*>details
    if domain == abi.CUPTI_CB_DOMAIN_DRIVER_API:
        if updates_graph(cbid) and call.callbackSite == abi.CUPTI_API_EXIT:
            if not (<const int*>call.functionReturnValue)[0]:
                on_update(<void**>call.functionParams)
    elif domain == abi.CUPTI_CB_DOMAIN_NVTX:
        on_nvtx_call(cbid, details)
    elif domain == abi.CUPTI_CB_DOMAIN_RESOURCE:
        if cbid in (CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED):
            on_node(
                <CUpti_GraphData*>(<const CUpti_ResourceData*>details).resourceDescriptor,
                cbid == CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED
            )


cdef void on_node(CUpti_GraphData* graph, bint is_clone) noexcept nogil:
    cdef uint64_t node = 0, original = 0
    if abi.cuptiGetGraphNodeId(graph.node, &node):
        return
    if is_clone and abi.cuptiGetGraphNodeId(graph.originalNode, &original):
        return
    cdef ThreadState* thread = this_thread()
    cdef NodeLabel label = NodeLabel(0 if is_clone else current_origin(thread, True), 0, False)
    tree.lock()
    if is_clone:  # It was announced as a new node first, so that label is replaced, even by none.
        label = latest_label(original)
    elif thread.collective.group_size != 0 and thread.communicator != NULL:
        label.collective = tree.intern_text(&thread.collective, sizeof(CollectiveCall), tree.DETAIL)
    set_label(node, 0, label)
    tree.unlock()


cdef void on_update(void** arguments) noexcept nogil:
    """An instantiated graph takes over the work of another graph, node for node."""
    cdef uint32_t updated = 0, source = 0
    cdef NodeLabel label, before
    cdef uint64_t node, position = 0
    cdef int64_t time = now()
    if abi.cuptiGetGraphExecId(<abi.CUgraphExec>arguments[0], &updated):
        return
    if abi.cuptiGetGraphId(<abi.CUgraph>arguments[1], &source):
        return
    tree.lock()
    while True:
        found = labels.lower_bound(NodeAndTime((<uint64_t>source << 32) + position, 0))
        if found == labels.end() or dereference(found).first.first >> 32 != source:
            break
        position = <uint32_t>dereference(found).first.first
        node, label = <uint64_t>updated << 32 | position, dereference(found).second
        before = latest_label(node)
        if before.origin != label.origin or before.collective != label.collective:
            set_label(node, time, label)
        position += 1
    tree.unlock()


cdef NodeLabel latest_label(uint64_t node) noexcept nogil:
    found = labels.upper_bound(NodeAndTime(node, INT64_MAX))
    if found != labels.begin():
        predecrement(found)
        if dereference(found).first.first == node:
            return dereference(found).second
    return NodeLabel(0, 0, False)


cdef void set_label(uint64_t node, int64_t since, NodeLabel label) noexcept nogil:
    global changes
    changes += 1
    if labels.size() >= MOST_LABELS:
        make_room()
    if since:  # The node may have had no origin until now, and its earlier replays keep that.
        if not labels.count(NodeAndTime(node, 0)):
            put(labels[0], NodeAndTime(node, 0), NodeLabel(0, 0, False))
    label.was_read = False
    put(labels[0], NodeAndTime(node, since), label)


cdef void make_room() noexcept nogil:
    """Drop the oldest graphs' labels, but spare once those that a batch has needed."""
    while labels.size() > MOST_LABELS * 3 // 4:
        found = labels.begin()
        while found != labels.end() and labels.size() > MOST_LABELS * 3 // 4:
            if dereference(found).second.was_read:
                dereference(found).second.was_read = False
                preincrement(found)
            else:
                found = labels.erase(found)


cdef LabelRow* copy_labels(size_t* known_changes, size_t* count) noexcept nogil:
    """All of them, for the caller to free. Null if none has changed since its last call."""
    cdef LabelRow* rows = NULL
    tree.lock()
    if changes != known_changes[0]:
        rows = <LabelRow*>malloc(labels.size() * sizeof(LabelRow))
    if rows:
        known_changes[0], count[0] = changes, 0
        for label in labels[0]:
            rows[count[0]] = LabelRow(
                label.first.first, label.first.second, label.second.origin, label.second.collective
            )
            count[0] += 1
    tree.unlock()
    return rows


def has_labels():
    """Whether any graph node has a label."""
    tree.lock()
    cdef bint found = labels.size() != 0
    tree.unlock()
    return found


def labels_of(nodes, int64_t start):
    """(node, since, origin, collective) for each label of these nodes, at `start` or later."""
    cdef uint64_t node
    cdef int64_t since
    cdef NodeLabel label = NodeLabel(0, 0, False)
    cdef bint is_found
    rows = []
    for node in nodes:
        since = INT64_MAX
        while since >= start:
            tree.lock()
            found = labels.lower_bound(NodeAndTime(node, since))
            is_found = found != labels.begin()
            if is_found:
                predecrement(found)
                is_found = dereference(found).first.first == node
            if is_found:
                dereference(found).second.was_read = True
                since, label = dereference(found).first.second, dereference(found).second
            tree.unlock()
            if not is_found:
                break
            rows.append((node, since, label.origin, label.collective))
    return rows
