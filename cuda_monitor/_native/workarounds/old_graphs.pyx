"""The remedy for `Quirk.OLD_GRAPHS`.

The launch of a graph that was instantiated before graph-level tracing began turns that tracing
off just in time. Graphs are traced node by node from then on.
"""

from libc.stdlib cimport free, realloc

from cuda_monitor._native cimport abi
from cuda_monitor._native.system cimport (
    atomic_get,
    atomic_set,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
)
from cuda_monitor._native.workarounds.driver_barrier cimport barrier_isolate, barrier_rejoin

cdef pthread_mutex_t lock
pthread_mutex_init(&lock, NULL)


cdef void note_new_graph(OldGraphGuard* guard, void* graph) noexcept nogil:
    cdef void** grown
    pthread_mutex_lock(&lock)
    if not is_listed(guard, graph):
        grown = <void**>realloc(guard.new_graphs, (guard.new_graph_count + 1) * sizeof(void*))
        if grown:
            grown[guard.new_graph_count] = graph
            guard.new_graphs = grown
            guard.new_graph_count += 1
    pthread_mutex_unlock(&lock)


cdef void forget_graphs(OldGraphGuard* guard) noexcept nogil:
    atomic_set(&guard.is_on, False)
    atomic_set(&guard.has_fired, False)
    pthread_mutex_lock(&lock)
    free(guard.new_graphs)
    guard.new_graphs = NULL
    guard.new_graph_count = 0
    pthread_mutex_unlock(&lock)


cdef void guard_graph_launch(
    OldGraphGuard* guard, void* graph, size_t* uses_barrier, CUpti_SubscriberHandle v2_subscriber
) noexcept nogil:
    """Call at the entry of a graph launch. `v2_subscriber` is null with classic records."""
    cdef abi.CUpti_ActivityKind kind = abi.CUPTI_ACTIVITY_KIND_GRAPH_TRACE
    # A start may enable the kind again while this launch waits to pass the barrier, hence the loop.
    while traces_whole_graphs(guard) and not is_new(guard, graph):
        barrier_isolate(uses_barrier)
        if traces_whole_graphs(guard):
            if v2_subscriber:
                abi.cuptiActivityDisable_v2(v2_subscriber, kind, NULL)
            else:
                abi.cuptiActivityDisable(kind)
            atomic_set(&guard.has_fired, True)  # Last, so that no launch overtakes the call above.
        barrier_rejoin(uses_barrier)


cdef bint traces_whole_graphs(OldGraphGuard* guard) noexcept nogil:
    return atomic_get(&guard.is_on) and not atomic_get(&guard.has_fired)


cdef bint is_new(OldGraphGuard* guard, void* graph) noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef bint found = is_listed(guard, graph)
    pthread_mutex_unlock(&lock)
    return found


cdef bint is_listed(OldGraphGuard* guard, void* graph) noexcept nogil:
    cdef size_t i
    for i in range(guard.new_graph_count):
        if guard.new_graphs[i] == graph:
            return True
    return False
