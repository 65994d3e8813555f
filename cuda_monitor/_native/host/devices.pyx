"""What the driver says of the devices. It needs no GIL, so that a journal can ask too."""

from libc.string cimport memset

cdef extern from "cuda_monitor/_native/driver.h" nogil:
    ctypedef enum CUdevice_attribute:
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        CU_DEVICE_ATTRIBUTE_CLOCK_RATE
        CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE
        CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH

    void* get_count "CM_DRIVER(cuDeviceGetCount)"
    void* get_device "CM_DRIVER(cuDeviceGet)"
    void* get_name "CM_DRIVER(cuDeviceGetName)"
    void* get_memory "CM_DRIVER(cuDeviceTotalMem)"
    void* get_attribute "CM_DRIVER(cuDeviceGetAttribute)"


cdef Driver look_up() noexcept nogil:
    """Only this waits for the loader, which another thread can keep for any time."""
    return Driver(
        <int (*)(int*) noexcept nogil>get_count,
        <int (*)(int*, int) noexcept nogil>get_device,
        <int (*)(char*, int, int) noexcept nogil>get_name,
        <int (*)(size_t*, int) noexcept nogil>get_memory,
        <int (*)(int*, int, int) noexcept nogil>get_attribute,
    )


cdef int count(Driver driver) noexcept nogil:
    """How many are visible. 0 until the program has initialised CUDA."""
    cdef int found = 0
    return 0 if driver.get_count(&found) else found


cdef Description describe(Driver driver, int ordinal) noexcept nogil:
    """What the driver does not tell is 0."""
    cdef Description found
    cdef int device = 0
    memset(&found, 0, sizeof(found))
    driver.get_device(&device, ordinal)
    driver.get_name(found.name, sizeof(found.name), device)
    driver.get_memory(&found.memory_bytes, device)
    found.multiprocessors = ask(driver, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device)
    found.major = ask(driver, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    found.minor = ask(driver, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    found.clock_hz = 1000 * ask(driver, CU_DEVICE_ATTRIBUTE_CLOCK_RATE, device)
    cdef size_t memory_khz = ask(driver, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, device)
    cdef size_t bits = ask(driver, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, device)
    found.memory_bytes_per_s = 2000 * memory_khz * bits // 8  # Memory moves data twice a cycle.
    cdef size_t threads = ask(driver, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device)
    found.resident_threads = found.multiprocessors * threads
    return found


cdef size_t ask(Driver driver, CUdevice_attribute attribute, int device) noexcept nogil:
    cdef int value = 0
    driver.get_attribute(&value, attribute, device)
    return value
