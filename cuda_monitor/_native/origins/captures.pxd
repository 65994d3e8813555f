from libc.stdint cimport int64_t, uint32_t, uint64_t

from cuda_monitor._native.abi cimport CUpti_CallbackDomain

cdef extern from "cupti_driver_cbid.h":
    enum:
        CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate
        CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate_v2


# As `labels_of` gives them.
cdef struct LabelRow:
    uint64_t node
    int64_t since
    uint32_t origin
    uint32_t collective


cdef inline bint updates_graph(uint32_t driver_call) noexcept nogil:
    return driver_call in (
        CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate, CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate_v2
    )


cdef void follow_captures(
    void* userdata, CUpti_CallbackDomain domain, uint32_t cbid, const void* details
) noexcept nogil
cdef LabelRow* copy_labels(size_t* known_changes, size_t* count) noexcept nogil
