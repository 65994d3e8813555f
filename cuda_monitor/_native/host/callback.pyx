"""The subscriber callback. It runs the workarounds and fills the call log, without the GIL."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from cuda_monitor._native cimport abi
from cuda_monitor._native.buffers.queue cimport BufferQueue
from cuda_monitor._native.buffers.queue_state cimport QUEUES, QueueState
from cuda_monitor._native.host.call_log cimport (
    log_call,
    log_nvtx_start,
    log_torch_events,
    prepare_call_log,
)
from cuda_monitor._native.origins.captures cimport follow_captures, updates_graph
from cuda_monitor._native.system cimport atomic_get, atomic_set
from cuda_monitor._native.workarounds.entry cimport on_driver_call, on_resource

cdef extern from "cupti_nvtx_cbid.h":
    enum:
        CUPTI_CBID_NVTX_nvtxRangeStartA
        CUPTI_CBID_NVTX_nvtxRangeStartW
        CUPTI_CBID_NVTX_nvtxRangeStartEx
        CUPTI_CBID_NVTX_nvtxDomainRangeStartEx
        CUPTI_CBID_NVTX_SIZE

cdef extern from "cupti_callbacks.h":
    ctypedef struct CUpti_NvtxData:
        const void* functionReturnValue

cdef size_t is_logging[QUEUES]


cdef inline bint starts_range(uint32_t nvtx_call) noexcept nogil:
    return nvtx_call in (
        CUPTI_CBID_NVTX_nvtxRangeStartA,
        CUPTI_CBID_NVTX_nvtxRangeStartW,
        CUPTI_CBID_NVTX_nvtxRangeStartEx,
        CUPTI_CBID_NVTX_nvtxDomainRangeStartEx,
    )


NVTX_START_CALLBACKS = tuple(call for call in range(CUPTI_CBID_NVTX_SIZE) if starts_range(call))
"""The NVTX calls that begin a start/end range. CUPTI's records do not tell those from pushes."""


@cython.final
cdef class SubscriberCallback:
    """The callback of the subscriber that fills one queue."""

    cdef QueueState* queue
    cdef readonly tuple addresses
    """The function and its user data."""

    def __init__(self, BufferQueue queue not None):
        cdef QueueState* state = queue.live()
        prepare_call_log(state)
        self.queue = state
        self.addresses = <size_t>on_callback, <size_t>state
        self.log_calls(False)

    def log_calls(self, bint on):
        """Whether to log the API calls that the callback is told of."""
        atomic_set(&is_logging[self.queue.index], on)

    def log_torch_events(self, bint on):
        """Whether to log those of PyTorch's operators, tensors and collectives that are heard."""
        log_torch_events(self.queue, on)


cdef void on_callback(
    void* userdata, abi.CUpti_CallbackDomain domain, uint32_t cbid, const void* details
) noexcept nogil:
    cdef QueueState* queue = <QueueState*>userdata
    cdef const abi.CUpti_CallbackData* call = <const abi.CUpti_CallbackData*>details
    cdef const CUpti_NvtxData* nvtx = <const CUpti_NvtxData*>details
    cdef bint is_runtime = domain == abi.CUPTI_CB_DOMAIN_RUNTIME_API
    if is_runtime or domain == abi.CUPTI_CB_DOMAIN_DRIVER_API:
        if not is_runtime:
            on_driver_call(queue, cbid, call)
            if updates_graph(cbid):
                follow_captures(NULL, domain, cbid, details)
        if atomic_get(&is_logging[queue.index]):
            log_call(queue, is_runtime, cbid, call)
    elif domain == abi.CUPTI_CB_DOMAIN_RESOURCE:
        on_resource(queue, cbid, details)
        follow_captures(NULL, domain, cbid, details)
    elif domain == abi.CUPTI_CB_DOMAIN_NVTX:
        if not starts_range(cbid):
            follow_captures(NULL, domain, cbid, details)
        elif nvtx.functionReturnValue:
            log_nvtx_start(queue, (<const uint64_t*>nvtx.functionReturnValue)[0])
