"""The one way into the native workarounds: `Workarounds` for Python, and two callback hooks."""

cimport cython
from libc.stdint cimport INT32_MAX, int64_t, uint8_t

from cuda_monitor._native cimport abi
from cuda_monitor._native.buffers.held cimport take_finished
from cuda_monitor._native.buffers.pool cimport PoolBuffer
from cuda_monitor._native.buffers.queue cimport BufferQueue, oldest_with_records
from cuda_monitor._native.buffers.queue_state cimport QUEUES, queue_catch_up, queue_with_window
from cuda_monitor._native.system cimport (
    atomic_add,
    atomic_get,
    atomic_set,
    pthread_atfork,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    steady,
)
from cuda_monitor._native.workarounds cimport (
    default_clock,
    driver_barrier,
    graph_budget,
    old_graphs,
    own_calls,
    replay_markers,
    stack_frames,
    stale_names,
)
from cuda_monitor._native.workarounds.quiesce cimport quiesce

from array import array

cdef extern from "cupti_callbacks.h":
    enum:
        CUPTI_CBID_RESOURCE_GRAPHEXEC_CREATED
        CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING
    ctypedef struct CUpti_ResourceData:
        void* resourceDescriptor
    ctypedef struct CUpti_GraphData:
        void* graphExec


ctypedef void (*NativeStep)(void*) noexcept nogil


cdef enum:
    DRIVER_CALLS = 2048


cdef enum CallRole:
    OTHER_CALL
    INSTANTIATION
    MODULE_CHANGE
    KERNEL_LAUNCH
    GRAPH_LAUNCH
    PER_THREAD_GRAPH_LAUNCH  # Its null stream is the thread's own default stream.


# One for each queue. Like the queues these are never freed, for the sake of late callbacks.
cdef struct WorkaroundState:
    abi.CUpti_SubscriberHandle subscriber
    bint is_v2
    uint8_t roles[DRIVER_CALLS]
    uint8_t passes_barrier[DRIVER_CALLS]
    size_t uses_barrier
    size_t saw_launch
    size_t is_noting_names
    size_t marks_replays
    size_t asks_for_frames
    old_graphs.OldGraphGuard old_graph_guard


UNKNOWN_GRAPH = replay_markers.UNKNOWN_GRAPH
MAY_LAUNCH_GRAPHS = replay_markers.MAY_LAUNCH_GRAPHS

cdef int64_t ENABLING_PATIENCE_NS = 250_000_000
cdef int64_t QUIET_NS = 3_000_000
cdef int64_t LONGEST_WITH_GIL_NS = 20_000_000
cdef int64_t LATE_WRITE_PATIENCE_NS = 500_000_000

cdef WorkaroundState states[QUEUES]
cdef size_t flush_guards  # How many queues have asked for `guard_flushes`.
cdef size_t worker_must_rest
cdef size_t quiesced_at
cdef pthread_mutex_t flushing_aside
cdef size_t switches_under_way  # The lock above guards it.


cdef void on_driver_call(
    QueueState* queue, uint32_t cbid, const CUpti_CallbackData* call
) noexcept nogil:
    cdef WorkaroundState* state = &states[queue.index]
    cdef uint8_t role = state.roles[cbid] if cbid < DRIVER_CALLS else OTHER_CALL
    cdef bint is_about_graph = role == INSTANTIATION or role >= GRAPH_LAUNCH
    cdef bint asks_for_frame = role == KERNEL_LAUNCH and atomic_get(&state.asks_for_frames)
    cdef bint passes = cbid < DRIVER_CALLS and state.passes_barrier[cbid]
    if role >= KERNEL_LAUNCH and not atomic_get(&state.saw_launch):
        atomic_set(&state.saw_launch, True)
    if call.callbackSite == abi.CUPTI_API_ENTER:
        # The barrier comes first, since kinds change while a call is held there.
        if passes:
            pass_barrier(state, True)
            if role >= MODULE_CHANGE and atomic_get(&flush_guards):
                driver_barrier.barrier_await(role == MODULE_CHANGE)
        if is_about_graph or asks_for_frame:
            own_calls.note_entry()
        if role == KERNEL_LAUNCH and atomic_get(&state.is_noting_names):
            stale_names.note_name(call.correlationId, call.symbolName)
        elif role >= GRAPH_LAUNCH:
            old_graphs.guard_graph_launch(
                &state.old_graph_guard, (<void**>call.functionParams)[0], &state.uses_barrier,
                state.subscriber if state.is_v2 else NULL
            )
            graph_budget.enforce_graph_budget(queue, &state.uses_barrier)
    else:
        if is_about_graph:
            follow_graph(queue, role, call)
        elif asks_for_frame:
            stack_frames.ask_if_due(queue, cbid, call)
        if passes:
            pass_barrier(state, False)


cdef void follow_graph(
    QueueState* queue, uint8_t role, const CUpti_CallbackData* call
) noexcept nogil:
    cdef bint may_call_driver = own_calls.begin_own_calls()
    if role == INSTANTIATION:
        replay_markers.note_instantiation(call, may_call_driver)
    elif may_call_driver and atomic_get(&states[queue.index].marks_replays):
        replay_markers.mark_replay(queue, call, role == PER_THREAD_GRAPH_LAUNCH)
    own_calls.end_own_calls()


cdef inline void pass_barrier(WorkaroundState* state, bint entering) noexcept nogil:
    if not atomic_get(&state.uses_barrier):
        return
    driver_barrier.barrier_pass(&state.uses_barrier, entering)
    # CUPTI's worker returns a buffer that one thread has filled while another may still be writing
    # to it. So once launches overlap, only our guarded flushes may return buffers.
    if atomic_get(&flush_guards) and not atomic_get(&worker_must_rest):
        if driver_barrier.barrier_saw_overlap():
            atomic_set(&worker_must_rest, True)
            abi.cuptiActivityFlushPeriod(INT32_MAX)


cdef void on_resource(QueueState* queue, uint32_t cbid, const void* details) noexcept nogil:
    cdef WorkaroundState* state = &states[queue.index]
    cdef const void* resource = (<const CUpti_ResourceData*>details).resourceDescriptor
    if cbid == CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING:
        if not atomic_get(&state.is_noting_names):
            start_noting_names(state)
    elif cbid == CUPTI_CBID_RESOURCE_GRAPHEXEC_CREATED:
        old_graphs.note_new_graph(&state.old_graph_guard, (<CUpti_GraphData*>resource).graphExec)


cdef CUptiResult flush_safely(uint32_t flag) noexcept nogil:
    """Flush CUPTI. Every flush goes through here, also those that the program asks for."""
    if atomic_get(&flush_guards):
        return driver_barrier.barrier_flush(flag)
    return abi.cuptiActivityFlushAll(flag)


cdef void flush_aside(void* decoder) noexcept nogil:
    """Flush for a decoder without the session's lock, unless kinds are being changed."""
    pthread_mutex_lock(&flushing_aside)
    cdef QueueState* queue = NULL if switches_under_way else queue_with_window(decoder)
    if queue:
        flush_safely(0)
        take_finished(queue)
        queue_catch_up(queue)
    pthread_mutex_unlock(&flushing_aside)


cdef void forget_flushes() noexcept nogil:
    pthread_mutex_init(&flushing_aside, NULL)


cdef void start_noting_names(WorkaroundState* state) noexcept nogil:
    cdef uint32_t call
    atomic_set(&state.is_noting_names, True)
    for call in range(DRIVER_CALLS):
        if state.roles[call] == KERNEL_LAUNCH:
            abi.cuptiEnableCallback(True, state.subscriber, abi.CUPTI_CB_DOMAIN_DRIVER_API, call)


cdef void wait_for_late_writes(const PoolBuffer* buffer) noexcept nogil:
    """NVTX and API records pass no barrier, but are whole once their thread has run a little."""
    cdef int64_t began = steady()
    if buffer.returned_at >= <int64_t>atomic_get(&quiesced_at):
        quiesce(LATE_WRITE_PATIENCE_NS)
        atomic_set(&quiesced_at, began)


cdef bint holds_records(void* argument) noexcept nogil:
    cdef QueueState* queue = <QueueState*>argument
    pthread_mutex_lock(&queue.lock)
    cdef PoolBuffer* buffer = oldest_with_records(queue)
    pthread_mutex_unlock(&queue.lock)
    return buffer != NULL


def note_plain_graph(size_t graph):
    """Put no more markers after this graph's replays."""
    replay_markers.note_plain_graph(graph)


@cython.final
cdef class Workarounds:
    """The workarounds for one queue and its subscriber. All are off until they are asked for."""

    cdef BufferQueue queue
    cdef WorkaroundState* state
    cdef bint has_subscriber, counts_records, guards_flushes

    def __init__(self, BufferQueue queue not None):
        self.queue = queue
        self.state = &states[queue.live().index]

    def use_subscriber(
        self, size_t handle, bint is_v2, kernel_launches, graph_launches,
        per_thread_graph_launches, instantiations
    ):
        """Name the subscriber and the driver's calls, before any callback is enabled."""
        self.state.subscriber = <abi.CUpti_SubscriberHandle>handle
        self.state.is_v2 = is_v2
        for calls, role in (
            (kernel_launches, KERNEL_LAUNCH),
            (graph_launches, GRAPH_LAUNCH),
            (per_thread_graph_launches, PER_THREAD_GRAPH_LAUNCH),
            (instantiations, INSTANTIATION),
        ):
            for call in calls:
                if 0 <= call < DRIVER_CALLS:
                    self.state.roles[call] = role
        replay_markers.prepare_markers()
        stale_names.begin_using_names()
        self.has_subscriber = True

    def close(self):
        """Turn all off. Call after closing the queue, whose decoders may need the noted names."""
        atomic_set(&self.state.uses_barrier, False)
        atomic_set(&self.state.saw_launch, False)
        atomic_set(&self.state.is_noting_names, False)
        atomic_set(&self.state.marks_replays, False)
        atomic_set(&self.state.asks_for_frames, False)
        old_graphs.forget_graphs(&self.state.old_graph_guard)
        if self.has_subscriber:
            stale_names.end_using_names()
        if self.counts_records:
            atomic_set(&graph_budget.graph_budget().applies, False)
            self.take_budget_enforced()
        if self.guards_flushes and not atomic_add(&flush_guards, <size_t>-1):
            if atomic_get(&worker_must_rest):
                atomic_set(&worker_must_rest, False)
                self.rest_worker(False)
        self.has_subscriber = self.counts_records = self.guards_flushes = False

    def take_saw_launch(self):
        """Whether the subscriber callback was told of a launch since the last call."""
        cdef bint saw_launch = atomic_get(&self.state.saw_launch)
        atomic_set(&self.state.saw_launch, False)
        return saw_launch

    # Quirk.STALE_NAMES

    def note_names(self):
        """Note the name of each kernel that is launched from now on."""
        with nogil:
            start_noting_names(self.state)

    @property
    def is_noting_names(self):
        return atomic_get(&self.state.is_noting_names) != 0

    # Quirk.OLD_GRAPHS

    def guard_old_graphs(self, bint on):
        """While on, the launch of a graph from before graph-level tracing ends that tracing."""
        if on:
            atomic_set(&self.state.old_graph_guard.is_on, True)
        else:
            old_graphs.forget_graphs(&self.state.old_graph_guard)

    @property
    def met_old_graph(self):
        return atomic_get(&self.state.old_graph_guard.has_fired) != 0

    # Quirk.HIDDEN_GRAPH_WORK

    def mark_replays(self, bint on):
        """Whether to put a marker after the replays that may need one."""
        atomic_set(&self.state.marks_replays, on)

    @property
    def has_marked_replays(self):
        return self.has_subscriber and replay_markers.has_marked()

    # Quirk.NO_STACK_FRAMES

    def ask_for_frames(self, bint on):
        """Whether to ask the driver about the functions that are launched, beginning afresh."""
        if on:
            stack_frames.prepare_asking(self.queue.live())
        atomic_set(&self.state.asks_for_frames, on)

    # Quirk.WALL_CLOCK_STEPS

    @staticmethod
    def steady_default_clock(bytes file_name):
        """Keep the libcupti of this file name from seeing steps of the wall clock."""
        default_clock.keep_steady(file_name)

    # Quirk.GRAPH_BUFFER_REUSE

    def count_records(self):
        """Charge this queue's records to the graph budget, whenever that applies."""
        cdef QueueState* queue = self.queue.locked()
        queue.hooks.on_filled = graph_budget.charge_buffer
        queue.hooks.on_refused = graph_budget.charge_dropped_record
        pthread_mutex_unlock(&queue.lock)
        self.counts_records = True

    def enable_guarded(self, uint32_t kind, bint budgeted):
        """Enable a classic kind of GPU work and arm its guards at once. Returns CUPTI's result.

        If `budgeted`, all such tracing ends at a graph launch that could fault.
        """
        cdef size_t* raised = &graph_budget.graph_budget().applies if budgeted else NULL
        cdef size_t* lowered = NULL
        if kind == abi.CUPTI_ACTIVITY_KIND_GRAPH_TRACE:
            lowered = &self.state.old_graph_guard.has_fired
        with nogil:
            result = driver_barrier.barrier_enable(kind, raised, lowered, ENABLING_PATIENCE_NS)
        return <int>result

    @property
    def is_budgeting(self):
        return atomic_get(&graph_budget.graph_budget().applies) != 0

    def charge_forced_flush(self):
        """Call before a forced flush, which uses up the rest of a device buffer."""
        graph_budget.charge_forced_flush()

    def renew_budget(self):
        """Call after finalizing CUPTI, which frees its device buffers."""
        atomic_set(&graph_budget.graph_budget().spent, 0)

    def take_budget_enforced(self):
        """Whether the budget has ended the tracing of GPU work since the last call."""
        cdef size_t* counter = &graph_budget.graph_budget().times_enforced
        cdef size_t times = atomic_get(counter)
        atomic_add(counter, -times)
        return times != 0

    # Quirk.DISABLE_DEADLOCK and Quirk.LAUNCH_DURING_ENABLE

    def name_barrier_calls(self, calls):
        """Say which driver calls are the barrier's, before their callbacks are enabled."""
        for call in range(DRIVER_CALLS):
            self.state.passes_barrier[call] = call in calls

    def use_barrier(self):
        """Have the barrier's calls pass it, if the subscriber callback is told of them."""
        atomic_set(&self.state.uses_barrier, True)
        driver_barrier.barrier_reset()

    def retire_barrier(self):
        """Undo `use_barrier`, once no guard is waiting at the barrier."""
        with nogil:
            driver_barrier.barrier_retire(&self.state.uses_barrier)

    def pause_calls(self, double patience):
        """Hold new calls at the barrier for a moment, and wait for those in progress."""
        with nogil:
            driver_barrier.barrier_pause(<int64_t>(patience * 1e9))

    def resume_calls(self):
        """Undo `pause_calls`, on the same thread."""
        with nogil:
            driver_barrier.barrier_resume()

    def disable_alone(self, kinds, double patience):
        """Disable classic kinds while no other thread is in CUDA. False if that time never came."""
        cdef QueueState* queue = self.queue.live()
        cdef bytes packed = array("I", kinds).tobytes()
        cdef const uint32_t* numbers = <const uint32_t*><const char*>packed
        cdef size_t count = len(packed) // 4
        cdef int64_t patience_ns = <int64_t>(patience * 1e9)
        if atomic_get(&self.state.uses_barrier):
            with nogil:
                done = driver_barrier.barrier_disable(
                    numbers, count, holds_records, queue, QUIET_NS, patience_ns
                )
            return done
        # Without a subscription, keeping the GIL is what stops Python's threads. Any other thread
        # can be seen only by the records that it makes.
        driver_barrier.barrier_reset()
        return driver_barrier.barrier_disable(
            numbers, count, holds_records, queue, QUIET_NS, LONGEST_WITH_GIL_NS
        )

    def switch_between_calls(self, kinds, bint on, double patience):
        """Enable or disable classic kinds while none of the barrier's calls is in progress.

        Returns CUPTI's result, or None if that time never came.
        """
        cdef bytes packed = array("I", kinds).tobytes()
        cdef const uint32_t* numbers = <const uint32_t*><const char*>packed
        cdef size_t count = len(packed) // 4
        cdef CUptiResult result = abi.CUPTI_SUCCESS
        with nogil:
            done = driver_barrier.barrier_switch(
                numbers, count, on, <int64_t>(patience * 1e9), &result
            )
        return <int>result if done else None

    # Quirk.FLUSH_RACE and Quirk.WORKER_DEADLOCK

    def guard_flushes(self, module_changes):
        """Pause launches during each flush, and let other records be finished before decoding."""
        for call in module_changes:
            if 0 <= call < DRIVER_CALLS:
                self.state.roles[call] = MODULE_CHANGE
        cdef QueueState* queue = self.queue.locked()
        queue.hooks.before_decoding = wait_for_late_writes
        pthread_mutex_unlock(&queue.lock)
        self.guards_flushes = True
        atomic_add(&flush_guards, 1)

    def note_switching(self, bint is_beginning, size_t function=0, size_t argument=0):
        """Keep CUPTI's worker and `flush_aside` from flushing while kinds change, or let them.

        A native `function` is called first, with no wait for the GIL in between.
        """
        global switches_under_way
        with nogil:
            if function:
                (<NativeStep>function)(<void*>argument)
            pthread_mutex_lock(&flushing_aside)
            switches_under_way += 1 if is_beginning else -1
            pthread_mutex_unlock(&flushing_aside)
        self.rest_worker(is_beginning)

    def rest_worker(self, bint resting):
        """Keep CUPTI's worker thread from waking by itself, or let it again if that is safe."""
        with nogil:
            if not resting and not atomic_get(&worker_must_rest):
                abi.cuptiActivityFlushPeriod(0)
            # Read again, as a launch may have raised the flag meanwhile.
            if resting or atomic_get(&worker_must_rest):
                abi.cuptiActivityFlushPeriod(INT32_MAX)

    @property
    def keeps_worker_resting(self):
        return atomic_get(&worker_must_rest) != 0


pthread_atfork(NULL, NULL, forget_flushes)
