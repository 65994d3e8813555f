"""Shares CUPTI with Kineto, the tracer behind torch.profiler and PyTorch's on-demand tracing.

Kineto assumes that CUPTI is its own. It subscribes for good, and replaces the buffer callbacks and
the clock unannounced, even for a profile of the CPU alone. Its daemon does so from a thread that
Python never sees. So its calls to CUPTI are redirected to this module, which has one rule: Kineto
has CUPTI from the first kind of GPU work that it enables until its last buffer is back. At other
times, while we have claimed CUPTI, its settings are only remembered. So a profile of the CPU alone
has no CUDA API calls for the time in which a monitor records.

Its subscription is a placeholder, since tracing needs none. Ours therefore survives it.
"""

from cpython.pystate cimport PyThreadState
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy
from posix.dlfcn cimport RTLD_LAZY, dlclose, dlopen, dlsym

from cuda_monitor._native cimport abi
from cuda_monitor._native.host.import_table cimport Redirection, redirect_imports
from cuda_monitor._native.system cimport (
    atomic_add,
    atomic_get,
    atomic_set,
    pthread_atfork,
    pthread_detach,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    pthread_t,
    start_thread,
)

cdef extern from "<dlfcn.h>":
    enum: RTLD_NOLOAD

cdef extern from "Python.h" nogil:
    PyThreadState* PyGILState_GetThisThreadState()

ctypedef void** (*Singleton)() noexcept nogil


cdef enum:
    KINDS = 128
    ATTRIBUTES = 64


cdef struct KinetoSettings:
    abi.CUpti_BuffersCallbackRequestFunc request
    abi.CUpti_BuffersCallbackCompleteFunc complete
    abi.CUpti_TimestampCallbackFunc clock
    uint64_t attributes[ATTRIBUTES]
    size_t attribute_sizes[ATTRIBUTES]  # 0 for one that it has not set.
    uint8_t event_timestamps
    bint kinds[KINDS]


cdef const char* LIBRARY = "libtorch_cpu.so"
cdef object handler = None
cdef bint is_intercepting, subscribed_earlier
cdef size_t is_listening, buffers_out
cdef char placeholder
# The lock guards the rest. No thread waits for the GIL while it holds the lock.
cdef pthread_mutex_t lock
cdef KinetoSettings settings
cdef bint is_claimed, is_granted, was_granted, has_asked_for_gpu


def intercept(size_t cupti_handle, on_change):
    """Redirect Kineto's calls, once. False if no PyTorch that uses this libcupti is loaded.

    While listening, `on_change` is called whenever `wants_cupti` may have changed.
    """
    global handler, is_intercepting, subscribed_earlier
    cdef Redirection[13] redirections = [
        Redirection("cuptiSubscribe", <void*>subscribe),
        Redirection("cuptiUnsubscribe", <void*>unsubscribe),
        Redirection("cuptiEnableCallback", <void*>enable_callback),
        Redirection("cuptiEnableDomain", <void*>enable_domain),
        Redirection("cuptiActivityRegisterCallbacks", <void*>register_callbacks),
        Redirection("cuptiActivityRegisterTimestampCallback", <void*>register_clock),
        Redirection("cuptiActivitySetAttribute", <void*>set_attribute),
        Redirection("cuptiActivityEnableCudaEventDeviceTimestamps", <void*>set_event_timestamps),
        Redirection("cuptiActivityEnableRuntimeApi", <void*>filter_runtime_call),
        Redirection("cuptiActivityEnableDriverApi", <void*>filter_driver_call),
        Redirection("cuptiActivityEnable", <void*>enable_kind),
        Redirection("cuptiActivityDisable", <void*>disable_kind),
        Redirection("cuptiActivityFlushAll", <void*>flush),
    ]
    if not is_intercepting:
        handler = on_change
        is_intercepting = redirect_imports(LIBRARY, <void*>cupti_handle, redirections, 13) != 0
        subscribed_earlier = is_intercepting and is_initialised()
    return is_intercepting


def had_subscribed():
    """Whether Kineto had set itself up, and so taken the real subscription, before `intercept`."""
    return subscribed_earlier


def wants_cupti():
    """Whether Kineto is tracing the GPU, or waiting to."""
    with nogil:
        pthread_mutex_lock(&lock)
        wanted = is_tracing()
        pthread_mutex_unlock(&lock)
    return wanted


def has_traced():
    """Whether Kineto has had CUPTI since `intercept`."""
    return was_granted


def claim(bint has_earlier_cpu_profile):
    """Keep Kineto from CUPTI until `release`. False if it is too late for that."""
    global is_claimed
    with nogil:
        pthread_mutex_lock(&lock)
        claimed = not is_tracing()
        if claimed and not is_claimed and (is_granted or has_earlier_cpu_profile):
            revoke()
        is_claimed |= claimed
        pthread_mutex_unlock(&lock)
    return claimed


def release():
    """Undo `claim`. If Kineto is waiting, it begins to trace."""
    global is_claimed
    with nogil:
        pthread_mutex_lock(&lock)
        is_claimed = False
        if not is_granted and has_kinds():
            grant()
        pthread_mutex_unlock(&lock)


def set_listening(bint listening):
    """Say whether any monitor is recording, or waiting to."""
    atomic_set(&is_listening, listening)


cdef bint is_initialised() noexcept nogil:
    """Kineto's API object holds its config loader, then its profiler once it has been set up."""
    cdef void* library = dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD)
    if library == NULL:
        return False
    cdef Singleton api = <Singleton>dlsym(library, "_ZN9libkineto3apiEv")
    cdef Singleton loader = <Singleton>dlsym(library, "_ZN9libkineto12ConfigLoader8instanceEv")
    dlclose(library)
    # Comparing the first member tests that layout. If it has changed, the holder counts as unknown.
    return api and loader and api()[0] == <void*>loader() and api()[1] != NULL


cdef bint has_kinds() noexcept nogil:
    cdef size_t kind
    for kind in range(KINDS):
        if settings.kinds[kind]:
            return True
    return False


cdef bint is_profiling() noexcept nogil:
    return has_kinds() or (is_granted and atomic_get(&buffers_out))


cdef bint is_tracing() noexcept nogil:
    return has_asked_for_gpu and is_profiling()


cdef bint is_cpu_kind(abi.CUpti_ActivityKind kind) noexcept nogil:
    """Whether Kineto enables this kind for a profile of the CPU alone."""
    return kind in (
        abi.CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION,
        abi.CUPTI_ACTIVITY_KIND_RUNTIME,
        abi.CUPTI_ACTIVITY_KIND_DRIVER,
    )


cdef void revoke() noexcept nogil:
    """Take CUPTI from a profile of the CPU alone, which gets the records that it has so far."""
    global is_granted
    cdef size_t kind
    for kind in range(KINDS):
        if is_cpu_kind(<abi.CUpti_ActivityKind>kind):
            abi.cuptiActivityDisable(<abi.CUpti_ActivityKind>kind)
    abi.cuptiActivityFlushAll(abi.CUPTI_ACTIVITY_FLAG_FLUSH_FORCED)
    atomic_set(&buffers_out, 0)
    is_granted = False


cdef void grant() noexcept nogil:
    """Give CUPTI the settings that Kineto has asked for."""
    global is_granted, was_granted
    cdef size_t i, size
    is_granted = was_granted = True
    if settings.clock:
        abi.cuptiActivityRegisterTimestampCallback(settings.clock)
    for i in range(ATTRIBUTES):
        size = settings.attribute_sizes[i]
        if size:
            abi.cuptiActivitySetAttribute(
                <abi.CUpti_ActivityAttribute>i, &size, &settings.attributes[i]
            )
    if settings.event_timestamps:
        abi.cuptiActivityEnableCudaEventDeviceTimestamps(settings.event_timestamps)
    if settings.request:
        abi.cuptiActivityRegisterCallbacks(request_buffer, complete_buffer)
    for i in range(KINDS):
        if settings.kinds[i]:
            abi.cuptiActivityEnable(<abi.CUpti_ActivityKind>i)


cdef void request_buffer(uint8_t** data, size_t* size, size_t* most) noexcept nogil:
    settings.request(data, size, most)
    if data[0]:
        atomic_add(&buffers_out, 1)


cdef void complete_buffer(
    abi.CUcontext context, uint32_t stream, uint8_t* data, size_t size, size_t filled
) noexcept nogil:
    settings.complete(context, stream, data, size, filled)
    if atomic_get(&buffers_out):  # CUPTI may also return a buffer that we had lent it.
        atomic_add(&buffers_out, <size_t>-1)


cdef void unlock_and_see_if_finished() noexcept nogil:
    global is_granted, has_asked_for_gpu
    cdef bint has_finished = has_asked_for_gpu and not is_profiling()
    if not is_profiling():
        is_granted = has_asked_for_gpu = False
    pthread_mutex_unlock(&lock)
    if has_finished:
        notify()


cdef void notify() noexcept nogil:
    """A Python thread handles the change before its profiler goes on.

    Kineto's own thread must not wait for the GIL: it holds a lock that a thread with the GIL may
    be waiting for. It goes on at once, and the handover falls into its warm-up.
    """
    cdef pthread_t thread
    if not atomic_get(&is_listening):
        return
    if PyGILState_GetThisThreadState():
        call_handler(NULL)
    elif not start_thread(&thread, call_handler, NULL):
        pthread_detach(thread)


cdef void* call_handler(void* unused) noexcept nogil:
    with gil:
        handler()
    return NULL


# What Kineto calls in place of CUPTI's functions.

cdef abi.CUptiResult subscribe(void** handle, void* callback, void* userdata) noexcept nogil:
    handle[0] = &placeholder
    return abi.CUPTI_SUCCESS


cdef abi.CUptiResult unsubscribe(abi.CUpti_SubscriberHandle handle) noexcept nogil:
    return abi.CUPTI_SUCCESS if <void*>handle == &placeholder else abi.cuptiUnsubscribe(handle)


cdef abi.CUptiResult enable_callback(
    uint32_t on, abi.CUpti_SubscriberHandle handle, abi.CUpti_CallbackDomain domain, uint32_t id
) noexcept nogil:
    if <void*>handle == &placeholder:
        return abi.CUPTI_SUCCESS
    return abi.cuptiEnableCallback(on, handle, domain, id)


cdef abi.CUptiResult enable_domain(
    uint32_t on, abi.CUpti_SubscriberHandle handle, abi.CUpti_CallbackDomain domain
) noexcept nogil:
    """Kineto does this only to finalize CUPTI from a callback, and gives that up if it fails."""
    if <void*>handle == &placeholder or (on and atomic_get(&is_listening)):
        return abi.CUPTI_ERROR_NOT_SUPPORTED
    return abi.cuptiEnableDomain(on, handle, domain)


cdef abi.CUptiResult register_callbacks(
    abi.CUpti_BuffersCallbackRequestFunc request, abi.CUpti_BuffersCallbackCompleteFunc complete
) noexcept nogil:
    pthread_mutex_lock(&lock)
    settings.request, settings.complete = request, complete
    pthread_mutex_unlock(&lock)
    return abi.CUPTI_SUCCESS


cdef abi.CUptiResult register_clock(abi.CUpti_TimestampCallbackFunc clock) noexcept nogil:
    pthread_mutex_lock(&lock)
    settings.clock = clock
    pthread_mutex_unlock(&lock)
    return abi.CUPTI_SUCCESS


cdef abi.CUptiResult set_attribute(
    abi.CUpti_ActivityAttribute attribute, size_t* size, void* value
) noexcept nogil:
    cdef abi.CUptiResult result = abi.CUPTI_SUCCESS
    pthread_mutex_lock(&lock)
    if <size_t>attribute < ATTRIBUTES and size[0] <= sizeof(uint64_t):
        memcpy(&settings.attributes[<size_t>attribute], value, size[0])
        settings.attribute_sizes[<size_t>attribute] = size[0]
    if not is_claimed:
        result = abi.cuptiActivitySetAttribute(attribute, size, value)
    pthread_mutex_unlock(&lock)
    return result


cdef abi.CUptiResult set_event_timestamps(uint8_t on) noexcept nogil:
    pthread_mutex_lock(&lock)
    settings.event_timestamps = on
    result = abi.CUPTI_SUCCESS if is_claimed else (
        abi.cuptiActivityEnableCudaEventDeviceTimestamps(on)
    )
    pthread_mutex_unlock(&lock)
    return result


# Kineto filters these calls again as it reads the records, so a filter need not be remembered.

cdef abi.CUptiResult filter_runtime_call(uint32_t call, uint8_t on) noexcept nogil:
    pthread_mutex_lock(&lock)
    result = abi.CUPTI_SUCCESS if is_claimed else abi.cuptiActivityEnableRuntimeApi(call, on)
    pthread_mutex_unlock(&lock)
    return result


cdef abi.CUptiResult filter_driver_call(uint32_t call, uint8_t on) noexcept nogil:
    pthread_mutex_lock(&lock)
    result = abi.CUPTI_SUCCESS if is_claimed else abi.cuptiActivityEnableDriverApi(call, on)
    pthread_mutex_unlock(&lock)
    return result


cdef abi.CUptiResult enable_kind(abi.CUpti_ActivityKind kind) noexcept nogil:
    global has_asked_for_gpu
    cdef abi.CUptiResult result = abi.CUPTI_SUCCESS
    if <size_t>kind >= KINDS:
        return abi.CUPTI_ERROR_INVALID_KIND
    pthread_mutex_lock(&lock)
    cdef bint must_ask = is_claimed and not has_asked_for_gpu and not is_cpu_kind(kind)
    has_asked_for_gpu |= not is_cpu_kind(kind)
    settings.kinds[<size_t>kind] = True
    if is_granted:
        result = abi.cuptiActivityEnable(kind)
    elif not is_claimed:
        grant()
    pthread_mutex_unlock(&lock)
    if must_ask:
        notify()
    return result


cdef abi.CUptiResult disable_kind(abi.CUpti_ActivityKind kind) noexcept nogil:
    if <size_t>kind >= KINDS:
        return abi.CUPTI_ERROR_INVALID_KIND
    pthread_mutex_lock(&lock)
    settings.kinds[<size_t>kind] = False
    result = abi.CUPTI_SUCCESS if is_claimed else abi.cuptiActivityDisable(kind)
    unlock_and_see_if_finished()
    return result


cdef abi.CUptiResult flush(uint32_t flag) noexcept nogil:
    pthread_mutex_lock(&lock)
    result = abi.CUPTI_SUCCESS if is_claimed else abi.cuptiActivityFlushAll(flag)
    if flag & abi.CUPTI_ACTIVITY_FLAG_FLUSH_FORCED and not has_kinds():
        atomic_set(&buffers_out, 0)  # CUPTI may keep an empty one.
    unlock_and_see_if_finished()
    return result


cdef void set_up() noexcept nogil:
    """At import, and in a forked child, where no monitor records."""
    global is_claimed, is_listening
    is_claimed = is_listening = False
    pthread_mutex_init(&lock, NULL)


set_up()
pthread_atfork(NULL, NULL, set_up)
