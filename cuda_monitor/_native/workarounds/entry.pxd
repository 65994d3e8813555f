from libc.stdint cimport uint8_t, uint32_t

from cuda_monitor._native.abi cimport CUpti_CallbackDomain, CUpti_SubscriberHandle

cdef enum:
    DRIVER_CALLS = 2048


cdef struct Guards:
    CUpti_SubscriberHandle subscriber
    bint in_use
    bint is_v2
    uint8_t launches[DRIVER_CALLS]  # KERNEL_LAUNCH, GRAPH_LAUNCH or 0, by driver call.
    size_t gating
    size_t saw_launch
    size_t noting_names
    size_t guarding_graphs
    size_t met_old_graph
    void** new_graphs
    size_t new_graph_count


cdef void guards_clear(Guards* guards) noexcept nogil
cdef void forget_graphs(Guards* guards) noexcept nogil
cdef void guards_configure(
    Guards* guards, size_t subscriber, bint is_v2, kernel_launches, graph_launches
) except *
cdef void guards_callback(
    Guards* guards, CUpti_CallbackDomain domain, uint32_t cbid, const void* details
) noexcept nogil
cdef bint launches_graph(Guards* guards, CUpti_CallbackDomain domain, uint32_t cbid) noexcept nogil
cdef void start_noting_names(Guards* guards) noexcept nogil
cdef const char* launched_name(uint32_t correlation_id) noexcept nogil
