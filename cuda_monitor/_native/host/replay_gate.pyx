# distutils: language = c++
"""The callback that keeps the range profiler off, except around one chosen launch.

Profiling destroys the context if the launch is a graph, and counts whatever else the GPU does
meanwhile. So one thread at a time passes this gate to give the GPU work, and after any launch that
was not foreseen, nothing more is profiled.
"""

from libc.stdint cimport uint32_t
from libc.stdlib cimport free
from libc.string cimport strncmp
from libcpp.set cimport set as ordered_set
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.utility cimport pair

from cuda_monitor._native cimport abi
from cuda_monitor._native.host.thread_state cimport this_thread
from cuda_monitor._native.system cimport (
    atomic_get,
    atomic_set,
    pthread_cond_broadcast,
    pthread_cond_init,
    pthread_cond_t,
    pthread_cond_wait,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
)

cdef extern from "<cxxabi.h>" nogil:
    char* demangle "abi::__cxa_demangle" (const char*, char*, size_t*, int*)

ctypedef abi.CUptiResult (*ProfilerFunction)(void*) noexcept nogil


cdef struct ProfilerCall:
    size_t function
    size_t parameters


cdef struct NativeProfiler:
    bint with_ranges  # See `Quirk.NO_AUTOMATIC_RANGES`.
    ProfilerCall wait  # For the GPU to be idle.
    ProfilerCall start
    ProfilerCall push
    ProfilerCall pop
    ProfilerCall stop
    ProfilerCall decode


ctypedef pair[string, size_t] NamedLaunch


cdef pthread_mutex_t lock
cdef pthread_cond_t is_free
pthread_mutex_init(&lock, NULL)
pthread_cond_init(&is_free, NULL)

cdef size_t is_watching
cdef int owner  # The thread that is in the gate, or 0. The lock guards it.

# These belong to that thread.
cdef size_t depth
cdef bint is_replaying
cdef abi.CUcontext context
cdef ordered_set[uint32_t] kernel_calls, graph_calls
cdef unordered_map[string, size_t] launch_counts
cdef NamedLaunch chosen
cdef bint is_awaited, was_profiled
cdef NativeProfiler profiler
cdef string unforeseen
cdef abi.CUptiResult failure


def callback_address():
    """The address of the callback, which needs every driver call that gives the GPU work."""
    return <size_t>on_call


def open_gate(kernel_launches, graph_launches, names):
    """Begin to watch. `names` are those of the kernels that are known to be harmless."""
    global kernel_calls, graph_calls, launch_counts, is_awaited, failure
    kernel_calls, graph_calls = kernel_launches, graph_launches
    launch_counts = dict.fromkeys(names, 0)
    is_awaited = False
    unforeseen.clear()
    failure = abi.CUPTI_SUCCESS
    atomic_set(&is_watching, True)


def begin_pass(size_t in_context, NamedLaunch launch, NativeProfiler native):
    """Profile a launch, which is a kernel's name and the count of its earlier ones from now on."""
    global context, chosen, profiler, is_awaited, was_profiled
    with nogil:
        wait_for_turn()
        context, chosen, profiler = <abi.CUcontext>in_context, launch, native
        is_awaited, was_profiled = True, False
        for entry in launch_counts:
            launch_counts[entry.first] = 0
        leave()


def end_pass():
    """Wait for the thread in the gate, and profile nothing until the next pass.

    Returns whether the launch was profiled, the name of what was not foreseen, and CUPTI's result.
    """
    global is_awaited
    cdef string halted_by
    with nogil:
        wait_for_turn()
        is_awaited, halted_by = False, unforeseen
        leave()
    return was_profiled, halted_by, <int>failure


def close_gate():
    """Wait for the thread in the gate, and let all pass from now on."""
    with nogil:
        wait_for_turn()
        atomic_set(&is_watching, False)
        leave()


cdef void on_call(
    void* userdata, abi.CUpti_CallbackDomain domain, uint32_t cbid, const void* details
) noexcept nogil:
    global is_replaying
    cdef const abi.CUpti_CallbackData* call = <const abi.CUpti_CallbackData*>details
    if domain != abi.CUPTI_CB_DOMAIN_DRIVER_API:
        return
    if call.callbackSite == abi.CUPTI_API_ENTER:
        if not atomic_get(&is_watching) and not is_inside():
            return
        wait_for_turn()
        if depth > 1:
            return
        if atomic_get(&is_watching) and kernel_calls.count(cbid):
            on_kernel(call)
        elif atomic_get(&is_watching) and graph_calls.count(cbid):
            halt(call.functionName)
        if not atomic_get(&is_watching):
            leave()
    elif is_inside():
        if is_replaying and depth == 1:
            is_replaying = False
            keep_counters()
        leave()


cdef void on_kernel(const abi.CUpti_CallbackData* call) noexcept nogil:
    global is_replaying, was_profiled
    cdef const char* symbol = call.symbolName if call.symbolName else call.functionName
    cdef bint is_mangled = strncmp(symbol, "_Z", 2) == 0
    cdef char* readable = demangle(symbol, NULL, NULL, NULL) if is_mangled else NULL
    cdef NamedLaunch launch
    launch.first = <const char*>readable if readable else symbol
    free(readable)
    if not launch_counts.count(launch.first):
        halt(launch.first.c_str())
        return
    launch.second = launch_counts[launch.first]
    launch_counts[launch.first] += 1
    if not is_awaited or call.context != context or launch != chosen:
        return
    if succeeds(profiler.wait) and succeeds(profiler.start):
        if profiler.with_ranges and not succeeds(profiler.push):
            succeeds(profiler.stop)
            return
        is_replaying = was_profiled = True


cdef void halt(const char* name) noexcept nogil:
    global unforeseen
    unforeseen = name
    atomic_set(&is_watching, False)


cdef void keep_counters() noexcept nogil:
    succeeds(profiler.wait)
    if profiler.with_ranges:
        succeeds(profiler.pop)
    if succeeds(profiler.stop) and not failure:
        succeeds(profiler.decode)


cdef bint succeeds(ProfilerCall call) noexcept nogil:
    """After a failure, nothing more is profiled."""
    global failure
    cdef abi.CUptiResult result = (<ProfilerFunction>call.function)(<void*>call.parameters)
    if result:
        failure = result
        atomic_set(&is_watching, False)
    return not result


cdef void wait_for_turn() noexcept nogil:
    global owner, depth
    cdef int thread = this_thread().id
    pthread_mutex_lock(&lock)
    while owner and owner != thread:
        pthread_cond_wait(&is_free, &lock)
    owner = thread
    depth += 1
    pthread_mutex_unlock(&lock)


cdef bint is_inside() noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef bint is_owner = owner == this_thread().id
    pthread_mutex_unlock(&lock)
    return is_owner


cdef void leave() noexcept nogil:
    global owner, depth
    pthread_mutex_lock(&lock)
    depth -= 1
    if not depth:
        owner = 0
        pthread_cond_broadcast(&is_free)
    pthread_mutex_unlock(&lock)
