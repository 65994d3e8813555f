from libc.stdint cimport int64_t, uint32_t, uint64_t

from cuda_monitor._native.abi cimport CUpti_CallbackData
from cuda_monitor._native.buffers.queue_state cimport QueueState
from cuda_monitor._native.host.thread_state cimport OpenOperator, ThreadState


cdef void prepare_call_log(QueueState* queue) noexcept nogil
cdef void log_call(
    QueueState* queue, bint is_runtime, uint32_t cbid, const CUpti_CallbackData* data
) noexcept nogil
cdef void log_marked_replay(
    QueueState* queue, uint32_t correlation_id, uint32_t graph_id, size_t graph, uint32_t suspicion
) noexcept nogil
cdef void log_stack_frame(QueueState* queue, uint32_t correlation_id, size_t size) noexcept nogil
cdef void log_nvtx_start(QueueState* queue, uint64_t range_id) noexcept nogil
cdef void log_operator(const OpenOperator* opened) noexcept nogil
cdef void log_tensor(
    uint64_t address, int64_t size, int64_t allocated, int64_t reserved, uint32_t device,
    uint32_t origin
) noexcept nogil
cdef void log_collective(const ThreadState* thread) noexcept nogil
cdef void log_torch_events(QueueState* queue, bint on) noexcept nogil
