from cuda_monitor._native.abi cimport CUpti_SubscriberHandle


cdef struct OldGraphGuard:
    size_t is_on
    size_t has_fired
    void** new_graphs  # Those that were instantiated under graph-level tracing.
    size_t new_graph_count


cdef void note_new_graph(OldGraphGuard* guard, void* graph) noexcept nogil
cdef void forget_graphs(OldGraphGuard* guard) noexcept nogil
cdef void guard_graph_launch(
    OldGraphGuard* guard, void* graph, size_t* uses_barrier, CUpti_SubscriberHandle v2_subscriber
) noexcept nogil
