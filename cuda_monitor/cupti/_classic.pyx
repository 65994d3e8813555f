"""The classic activity API, which has fixed records and one client a process."""

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cuda_monitor._native cimport abi

from cuda_monitor.cupti._enums import ActivityKind
from cuda_monitor.cupti._records import ATTRIBUTE_SIZES
from cuda_monitor.cupti._values import check

cdef enum:
    PROBE_WORDS = 1024


def register_callbacks(size_t request, size_t complete):
    """Take over the buffer callbacks from whoever had them."""
    with nogil:
        result = abi.cuptiActivityRegisterCallbacks(
            <abi.CUpti_BuffersCallbackRequestFunc>request,
            <abi.CUpti_BuffersCallbackCompleteFunc>complete,
        )
    check("cuptiActivityRegisterCallbacks", result)


def set_clock(size_t function):
    """Have CUPTI read the time from this native function."""
    with nogil:
        result = abi.cuptiActivityRegisterTimestampCallback(
            <abi.CUpti_TimestampCallbackFunc>function
        )
    check("cuptiActivityRegisterTimestampCallback", result)


def timestamp():
    """The time now, on CUPTI's clock."""
    cdef uint64_t time = 0
    with nogil:
        result = abi.cuptiGetTimestamp(&time)
    check("cuptiGetTimestamp", result)
    return time


def enable(abi.CUpti_ActivityKind kind, *, bint dump=False):
    """Record a kind; with `dump`, also the objects of it that exist."""
    with nogil:
        result = abi.cuptiActivityEnableAndDump(kind) if dump else abi.cuptiActivityEnable(kind)
    function = "cuptiActivityEnableAndDump" if dump else "cuptiActivityEnable"
    check(function, result, f"kind {ActivityKind(kind).name}")


def disable(abi.CUpti_ActivityKind kind):
    """Stop recording a kind."""
    with nogil:
        result = abi.cuptiActivityDisable(kind)
    check("cuptiActivityDisable", result)


def record_call(abi.CUpti_ActivityKind kind, uint32_t call, bint record):
    """Turn the records of one runtime or driver call on or off."""
    if kind == abi.CUPTI_ACTIVITY_KIND_RUNTIME:
        check("cuptiActivityEnableRuntimeApi", abi.cuptiActivityEnableRuntimeApi(call, record))
    else:
        check("cuptiActivityEnableDriverApi", abi.cuptiActivityEnableDriverApi(call, record))


def dropped_records():
    """How many records were dropped since the last call."""
    cdef size_t count = 0
    with nogil:
        result = abi.cuptiActivityGetNumDroppedRecords(NULL, 0, &count)
    check("cuptiActivityGetNumDroppedRecords", result)
    return count


def swap_attribute(abi.CUpti_ActivityAttribute attribute, uint64_t value):
    """Set an attribute, through its own function where it has one. Returns the value before."""
    cdef uint64_t before = 0
    cdef size_t size = ATTRIBUTE_SIZES[attribute]
    with nogil:
        if attribute == abi.CUPTI_ACTIVITY_ATTR_THREAD_ID_TYPE:
            abi.cuptiGetThreadIdType(<abi.CUpti_ActivityThreadIdType*>&before)
            result = abi.cuptiSetThreadIdType(<abi.CUpti_ActivityThreadIdType>value)
        elif attribute == abi.CUPTI_ACTIVITY_ATTR_ENABLE_KERNEL_LATENCY_TIMESTAMPS:
            result = abi.cuptiActivityEnableLatencyTimestamps(value)
        elif attribute == abi.CUPTI_ACTIVITY_ATTR_ENABLE_CUDA_EVENT_DEVICE_TIMESTAMPS:
            result = abi.cuptiActivityEnableCudaEventDeviceTimestamps(value)
        elif attribute == abi.CUPTI_ACTIVITY_ATTR_ENABLE_KERNEL_LAUNCH_ATTRIBUTES:
            result = abi.cuptiActivityEnableLaunchAttributes(value)
        elif attribute == abi.CUPTI_ACTIVITY_ATTR_ENABLE_ALLOCATION_SOURCE_TRACKING:
            result = abi.cuptiActivityEnableAllocationSource(value)
        else:
            abi.cuptiActivityGetAttribute(attribute, &size, &before)
            result = abi.cuptiActivitySetAttribute(attribute, &size, &value)
    check("cuptiActivitySetAttribute", result)
    return before


def record_size(uint32_t kind):
    """The size of this library's records of a kind, or 0 if it has none.

    Old libraries have no call for this, so let them step through a buffer of such records.
    """
    cdef uint64_t words[PROBE_WORDS]
    cdef abi.CUpti_Activity* record = NULL
    cdef size_t i
    for i in range(PROBE_WORDS):
        words[i] = kind
    for _ in range(2):
        if abi.cuptiActivityGetNextRecord(<uint8_t*>words, sizeof(words), &record):
            return 0
    return <char*>record - <char*>words
