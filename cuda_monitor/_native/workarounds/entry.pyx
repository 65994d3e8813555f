"""Guards against two faults of CUPTI. They run in the subscriber callback, without the GIL.

Names. CUPTI 13.0 to 13.4.0 caches kernel names by their address, so once a module is unloaded,
a new kernel can get an old one's name. The launch callback has the right name. It is noted by
correlation id, and the decoder prefers it.

Graphs. With graph-level tracing on, launching a graph that was instantiated earlier crashes
CUPTI 13.0 and older, and leaves no record in newer ones. Such a launch turns that tracing off
just in time, and graphs are traced node by node from then on.
"""

from libc.stdint cimport uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset, strcmp, strlen

from cuda_monitor._native.workarounds.driver_barrier cimport gate_isolate, gate_pass, gate_rejoin
from cuda_monitor._native.system cimport (
    atomic_get,
    atomic_set,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
)
from cuda_monitor._native cimport abi

cdef extern from "cupti_callbacks.h":
    enum:
        CUPTI_CBID_RESOURCE_GRAPHEXEC_CREATED
        CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING
    ctypedef struct CUpti_ResourceData:
        void* resourceDescriptor
    ctypedef struct CUpti_GraphData:
        void* graphExec

cdef enum:
    KERNEL_LAUNCH = 1
    GRAPH_LAUNCH = 2
    # A launch's name is kept for so many API calls: several flushes' worth.
    RECENT_CALLS = 1 << 19
    NAME_SLOTS = 1 << 16
    NAME_BYTES = 32 << 20


cdef struct NameSlot:
    const char* address
    size_t copy


# These take memory only where they are touched.
cdef size_t recent[RECENT_CALLS]  # A correlation id in the high half, an offset in the low.
cdef NameSlot slots[NAME_SLOTS]
cdef char copies[NAME_BYTES]
cdef size_t slots_used, copies_used = 1, users
cdef bint has_noted
cdef pthread_mutex_t lock
pthread_mutex_init(&lock, NULL)


cdef void guards_clear(Guards* guards) noexcept nogil:
    """A callback that began before unsubscribing may still be running: leave it what it reads."""
    global users, has_noted, slots_used, copies_used
    atomic_set(&guards.gating, False)
    atomic_set(&guards.saw_launch, False)
    atomic_set(&guards.noting_names, False)
    forget_graphs(guards)
    pthread_mutex_lock(&lock)
    users -= guards.in_use
    guards.in_use = False
    if has_noted and not users:
        memset(recent, 0, sizeof(recent))  # Correlation ids start again if CUPTI is finalized.
        memset(slots, 0, sizeof(slots))
        has_noted, slots_used, copies_used = False, 0, 1
    pthread_mutex_unlock(&lock)


cdef void forget_graphs(Guards* guards) noexcept nogil:
    atomic_set(&guards.guarding_graphs, False)
    atomic_set(&guards.met_old_graph, False)
    pthread_mutex_lock(&lock)
    free(guards.new_graphs)
    guards.new_graphs = NULL
    guards.new_graph_count = 0
    pthread_mutex_unlock(&lock)


cdef void guards_configure(
    Guards* guards, size_t subscriber, bint is_v2, kernel_launches, graph_launches
) except *:
    global users
    guards_clear(guards)
    users += 1
    guards.in_use = True
    guards.subscriber = <abi.CUpti_SubscriberHandle>subscriber
    guards.is_v2 = is_v2
    for calls, launch in ((kernel_launches, KERNEL_LAUNCH), (graph_launches, GRAPH_LAUNCH)):
        for call in calls:
            if 0 <= call < DRIVER_CALLS:
                guards.launches[call] = launch


cdef void guards_callback(
    Guards* guards, CUpti_CallbackDomain domain, uint32_t cbid, const void* details
) noexcept nogil:
    cdef const abi.CUpti_CallbackData* call = <const abi.CUpti_CallbackData*>details
    cdef const CUpti_ResourceData* resource = <const CUpti_ResourceData*>details
    if domain == abi.CUPTI_CB_DOMAIN_RESOURCE:
        if cbid == CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING:
            if not atomic_get(&guards.noting_names):
                start_noting_names(guards)
        elif cbid == CUPTI_CBID_RESOURCE_GRAPHEXEC_CREATED:
            is_new_graph(guards, (<CUpti_GraphData*>resource.resourceDescriptor).graphExec, True)
    elif domain == abi.CUPTI_CB_DOMAIN_DRIVER_API:
        guard_call(guards, guards.launches[cbid] if cbid < DRIVER_CALLS else 0, call)


cdef void guard_call(
    Guards* guards, uint8_t launch, const abi.CUpti_CallbackData* call
) noexcept nogil:
    cdef bint entering = call.callbackSite == abi.CUPTI_API_ENTER
    if launch and not atomic_get(&guards.saw_launch):
        atomic_set(&guards.saw_launch, True)
    gate_pass(&guards.gating, entering)  # First: kinds are enabled while a call is held there.
    if entering and launch == KERNEL_LAUNCH and atomic_get(&guards.noting_names):
        note_name(call.correlationId, call.symbolName)
    while entering and launch == GRAPH_LAUNCH and traces_whole_graphs(guards):
        if is_new_graph(guards, (<void**>call.functionParams)[0], False):
            break
        stop_tracing_graphs(guards)


cdef bint traces_whole_graphs(Guards* guards) noexcept nogil:
    return atomic_get(&guards.guarding_graphs) and not atomic_get(&guards.met_old_graph)


cdef bint launches_graph(Guards* guards, CUpti_CallbackDomain domain, uint32_t cbid) noexcept nogil:
    if domain != abi.CUPTI_CB_DOMAIN_DRIVER_API or cbid >= DRIVER_CALLS:
        return False
    return guards.launches[cbid] == GRAPH_LAUNCH


cdef void start_noting_names(Guards* guards) noexcept nogil:
    cdef uint32_t call
    atomic_set(&guards.noting_names, True)
    for call in range(DRIVER_CALLS):
        if guards.launches[call] == KERNEL_LAUNCH:
            abi.cuptiEnableCallback(True, guards.subscriber, abi.CUPTI_CB_DOMAIN_DRIVER_API, call)


cdef void note_name(uint32_t correlation_id, const char* name) noexcept nogil:
    global has_noted
    if name == NULL:
        return
    pthread_mutex_lock(&lock)
    has_noted = True
    cdef size_t copy = lasting_copy(name)
    atomic_set(&recent[correlation_id % RECENT_CALLS], <size_t>correlation_id << 32 | copy)
    pthread_mutex_unlock(&lock)


cdef size_t lasting_copy(const char* name) noexcept nogil:
    """The offset in `copies` of a name, which outlives its module there. 0 if there is no room."""
    global slots_used, copies_used
    cdef size_t index = (<uint64_t>name * 0x9E3779B97F4A7C15ULL >> 32) % NAME_SLOTS, size
    while slots[index].address and slots[index].address != name:
        index = (index + 1) % NAME_SLOTS
    if slots[index].address and strcmp(copies + slots[index].copy, name) == 0:
        return slots[index].copy
    size = strlen(name) + 1
    if copies_used + size > NAME_BYTES or slots_used > NAME_SLOTS // 2:
        return 0
    slots_used += slots[index].address == NULL
    slots[index] = NameSlot(name, copies_used)
    memcpy(copies + copies_used, name, size)
    copies_used += size
    return slots[index].copy


cdef const char* launched_name(uint32_t correlation_id) noexcept nogil:
    """The name that was noted for a launch, or null."""
    cdef size_t entry = atomic_get(&recent[correlation_id % RECENT_CALLS])
    return copies + <uint32_t>entry if entry >> 32 == correlation_id and <uint32_t>entry else NULL


cdef bint is_new_graph(Guards* guards, void* graph, bint add) noexcept nogil:
    """Whether a graph was instantiated under graph-level tracing. With `add`, note that it was."""
    cdef size_t i = 0
    cdef void** grown
    pthread_mutex_lock(&lock)
    while i < guards.new_graph_count and guards.new_graphs[i] != graph:
        i += 1
    cdef bint found = i < guards.new_graph_count
    if add and not found:
        grown = <void**>realloc(guards.new_graphs, (i + 1) * sizeof(void*))
        if grown:
            grown[i] = graph
            guards.new_graphs = grown
            guards.new_graph_count += 1
    pthread_mutex_unlock(&lock)
    return found


cdef void stop_tracing_graphs(Guards* guards) noexcept nogil:
    cdef abi.CUpti_ActivityKind kind = abi.CUPTI_ACTIVITY_KIND_GRAPH_TRACE
    gate_isolate(&guards.gating)
    if traces_whole_graphs(guards):
        if guards.is_v2:
            abi.cuptiActivityDisable_v2(guards.subscriber, kind, NULL)
        else:
            abi.cuptiActivityDisable(kind)
        atomic_set(&guards.met_old_graph, True)  # Last, so that no launch overtakes this call.
    gate_rejoin(&guards.gating)
