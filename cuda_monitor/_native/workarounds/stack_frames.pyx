"""The remedy for `Quirk.NO_STACK_FRAMES`: ask the driver how much local memory a function has.

The answers are samples, from which `recording/instruments/local_memory.py` learns the driver's own
part of each kernel's total. So a launch that is not asked about never gets a wrong figure.
"""

from libc.stdint cimport int64_t, uint64_t

from cuda_monitor._native.buffers.queue_state cimport QUEUES
from cuda_monitor._native.host.call_log cimport log_stack_frame
from cuda_monitor._native.system cimport atomic_get, atomic_set, steady
from cuda_monitor._native.workarounds cimport own_calls

cdef extern from "cupti_driver_cbid.h":
    enum:
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz

cdef extern from "cuda_monitor/_native/driver.h" nogil:
    """
    #define CM_FRAME_CALLS(X) X(cuFuncGetAttribute) X(cuKernelGetAttribute) X(cuCtxGetDevice)
    CM_FRAME_CALLS(CM_DECLARE)
    static void cm_look_up_frame_calls(void) { CM_FRAME_CALLS(CM_LOOK_UP) }
    """
    ctypedef void* CUfunction
    ctypedef void* CUkernel
    ctypedef enum CUfunction_attribute:
        CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES

    void look_up_calls "cm_look_up_frame_calls" ()
    int ask_function "cm_cuFuncGetAttribute" (int*, CUfunction_attribute, CUfunction)
    int ask_kernel "cm_cuKernelGetAttribute" (int*, CUfunction_attribute, CUkernel, int)
    int get_device "cm_cuCtxGetDevice" (int*)


cdef enum:
    SLOT_BITS = 12
    SLOTS = 1 << SLOT_BITS
    SLOTS_TO_TRY = 8


cdef struct AskedFunction:
    size_t key  # Its handle, mixed with its context's. 0 if the slot is free.
    size_t has_frame


# A larger total can mean a frame, or that the driver's part has grown. So functions that have a
# frame are asked about again, one of them in each period.
cdef int64_t PERIOD_NS = 1_000_000
cdef AskedFunction asked[QUEUES][SLOTS]
cdef size_t asked_at[QUEUES]
cdef bint has_looked_up


cdef void prepare_asking(const QueueState* queue) noexcept:
    """Have each function asked about at its next launch."""
    global has_looked_up
    cdef size_t i
    if not has_looked_up:
        look_up_calls()
        has_looked_up = True
    for i in range(SLOTS):
        if atomic_get(&asked[queue.index][i].key):
            atomic_set(&asked[queue.index][i].key, 0)


cdef void ask_if_due(
    QueueState* queue, uint32_t cbid, const CUpti_CallbackData* launch
) noexcept nogil:
    """Call at the exit of a kernel's launch, by when its code has been loaded."""
    if (<const int*>launch.functionReturnValue)[0]:
        return
    cdef bint has_config = cbid in (
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz
    )
    cdef void* function = (<void**>launch.functionParams)[has_config]
    cdef size_t key = <size_t>function ^ <size_t>launch.context << 1
    cdef AskedFunction* slot = slot_for(asked[queue.index], key)
    if slot == NULL:
        return
    if atomic_get(&slot.key) == key:
        if not atomic_get(&slot.has_frame):
            return
        if steady() - <int64_t>atomic_get(&asked_at[queue.index]) < PERIOD_NS:
            return
    cdef int size
    if own_calls.begin_own_calls():
        size = local_size(function)
        atomic_set(&slot.has_frame, size > 0)
        atomic_set(&slot.key, key)
        atomic_set(&asked_at[queue.index], steady())
        if size >= 0:
            log_stack_frame(queue, launch.correlationId, size)
    own_calls.end_own_calls()


cdef inline AskedFunction* slot_for(AskedFunction* slots, size_t key) noexcept nogil:
    """The slot that has this key, or a free one. Null if other functions have all of its places."""
    cdef size_t first = <uint64_t>key * 0x9E3779B97F4A7C15ULL >> (64 - SLOT_BITS), i, found
    for i in range(first, first + SLOTS_TO_TRY):
        found = atomic_get(&slots[i % SLOTS].key)
        if found == key or found == 0:
            return &slots[i % SLOTS]
    return NULL


cdef int local_size(void* function) noexcept nogil:
    """-1 if the driver will not tell. A launch takes a context's function or a library's kernel."""
    cdef int size = 0, device = 0
    if not ask_function(&size, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, <CUfunction>function):
        return size
    if get_device(&device):
        return -1
    if ask_kernel(&size, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, <CUkernel>function, device):
        return -1
    return size
