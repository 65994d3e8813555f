"""The few calls that recording makes to the CUDA driver. Only `initialise` starts CUDA.

Importing cuda-bindings for them would be most of the time of a first `start()`, and megabytes.
"""

from libc.stdint cimport uintptr_t

from cuda_monitor._native.host cimport devices

cdef extern from "cuda_monitor/_native/driver.h" nogil:
    ctypedef void* CUcontext
    ctypedef void* CUstream
    enum: CU_STREAM_NON_BLOCKING
    ctypedef enum CUresult:
        CUDA_SUCCESS
    ctypedef enum CUlimit:
        CU_LIMIT_STACK_SIZE
    ctypedef enum CUstreamCaptureMode:
        CU_STREAM_CAPTURE_MODE_RELAXED
    ctypedef enum CUdevice_attribute:
        CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID
        CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID

    CUresult init "CM_DRIVER(cuInit)" (unsigned)
    CUresult get_error_name "CM_DRIVER(cuGetErrorName)" (CUresult, const char**)
    CUresult get_device "CM_DRIVER(cuDeviceGet)" (int*, int)
    CUresult get_attribute "CM_DRIVER(cuDeviceGetAttribute)" (int*, CUdevice_attribute, int)
    CUresult get_primary_state "CM_DRIVER(cuDevicePrimaryCtxGetState)" (int, unsigned*, int*)
    CUresult retain_primary "CM_DRIVER(cuDevicePrimaryCtxRetain)" (CUcontext*, int)
    CUresult release_primary "CM_DRIVER(cuDevicePrimaryCtxRelease)" (int)
    CUresult get_current "CM_DRIVER(cuCtxGetCurrent)" (CUcontext*)
    CUresult get_current_device "CM_DRIVER(cuCtxGetDevice)" (int*)
    CUresult push "CM_DRIVER(cuCtxPushCurrent)" (CUcontext)
    CUresult pop "CM_DRIVER(cuCtxPopCurrent)" (CUcontext*)
    CUresult get_limit "CM_DRIVER(cuCtxGetLimit)" (size_t*, CUlimit)
    CUresult create_stream "CM_DRIVER(cuStreamCreate)" (CUstream*, unsigned)
    CUresult destroy_stream "CM_DRIVER(cuStreamDestroy)" (CUstream)
    CUresult swap_capture_mode "CM_DRIVER(cuThreadExchangeStreamCaptureMode)" (
        CUstreamCaptureMode*
    )

ctypedef CUresult (*Step)() noexcept nogil


def initialise():
    """Initialise CUDA. Returns the name of the error, or None."""
    with nogil:
        result = init(0)
    return error_name(result)


def device_count():
    """How many devices are visible. 0 until the program has initialised CUDA."""
    with nogil:
        count = devices.count(devices.look_up())
    return count


def describe(int ordinal):
    """A device's name, multiprocessors, bytes of memory, capability, bandwidth and clock."""
    with nogil:
        found = devices.describe(devices.look_up(), ordinal)
    return (
        found.name.decode("utf-8", "replace"), found.multiprocessors, found.memory_bytes,
        f"{found.major}.{found.minor}", found.memory_bytes_per_s, found.clock_hz
    )


def resident_threads(int ordinal):
    """How many threads a device can hold at once, or 0."""
    with nogil:
        found = devices.describe(devices.look_up(), ordinal)
    return found.resident_threads


def pci_address(int ordinal):
    """Where a device is. Unlike its ordinal, that is the same in every process."""
    cdef int device = 0, domain = 0, bus = 0, slot = 0
    with nogil:
        get_device(&device, ordinal)
        get_attribute(&domain, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, device)
        get_attribute(&bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device)
        get_attribute(&slot, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, device)
    return f"{domain:04x}:{bus:02x}:{slot:02x}"


def current_context():
    """This thread's context, or 0."""
    cdef CUcontext context = NULL
    with nogil:
        result = get_current(&context)
    return 0 if result else <uintptr_t>context


def device_in_use():
    """The device of this thread's context, else the first with a primary one, else None."""
    cdef int device = 0, active = 0, count = device_count(), ordinal
    cdef unsigned flags = 0
    with nogil:
        active = not get_current_device(&device)
        for ordinal in range(count):
            if not active and not get_device(&device, ordinal):
                get_primary_state(device, &flags, &active)
    return device if active else None


def fatal_error(uintptr_t context=0):
    """The name of the sticky error of this context or of a live primary one, if there is any."""
    return error_name(in_each_context(ask_limit, <CUcontext>context))


def wait_for_locks():
    """Wait for any call that holds the lock of a primary context, as a module load does."""
    in_each_context(make_stream, NULL)


cdef CUresult ask_limit() noexcept nogil:
    cdef size_t limit = 0
    return get_limit(&limit, CU_LIMIT_STACK_SIZE)


cdef CUresult make_stream() noexcept nogil:
    cdef CUstream stream = NULL
    if not create_stream(&stream, CU_STREAM_NON_BLOCKING):
        destroy_stream(stream)
    return CUDA_SUCCESS


cdef CUresult in_each_context(Step step, CUcontext context):
    """Take a step in `context`, if any, and each live primary one, up to the first error.

    This creates no context, and leaves any thread's graph capture intact.
    """
    cdef CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED
    cdef int count = device_count(), ordinal
    cdef CUresult error
    with nogil:
        refused = swap_capture_mode(&mode)
        error = in_context(step, context) if context else CUDA_SUCCESS
        for ordinal in range(count):
            error = error or in_primary(step, ordinal)
        if not refused:
            swap_capture_mode(&mode)
    return error


cdef CUresult in_primary(Step step, int ordinal) noexcept nogil:
    cdef CUcontext context = NULL
    cdef unsigned flags = 0
    cdef int device = 0, active = 0
    if get_device(&device, ordinal) or get_primary_state(device, &flags, &active) or not active:
        return CUDA_SUCCESS
    cdef CUresult error = retain_primary(&context, device)
    if not error:
        error = in_context(step, context)
        release_primary(device)
    return error


cdef CUresult in_context(Step step, CUcontext context) noexcept nogil:
    if push(context):
        return CUDA_SUCCESS
    cdef CUresult error = step()
    pop(&context)
    return error


cdef object error_name(CUresult result):
    cdef const char* name = NULL
    if result == CUDA_SUCCESS:
        return None
    return f"CUDA error {<int>result}" if get_error_name(result, &name) else name.decode()
