from cuda_monitor._native.abi cimport CUpti_CallbackData
from cuda_monitor._native.buffers.queue_state cimport QueueState


# Why a replay may hold work that CUPTI does not record.
cdef enum Suspicion:
    NO_SUSPICION
    UNKNOWN_GRAPH
    MAY_LAUNCH_GRAPHS


cdef void prepare_markers() noexcept
cdef bint has_marked() noexcept nogil
cdef void note_instantiation(const CUpti_CallbackData* call, bint may_ask) noexcept nogil
cdef void note_plain_graph(size_t graph) noexcept nogil
cdef void mark_replay(
    QueueState* queue, const CUpti_CallbackData* call, bint per_thread_stream
) noexcept nogil
