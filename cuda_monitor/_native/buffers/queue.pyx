"""`Collector`: Python's handle on a lane, its pool and its decoding thread."""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport UINT64_MAX, int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from cuda_monitor._native.host.callback cimport calls_callback
from cuda_monitor._native.decode.decoder cimport Decoder
from cuda_monitor._native.workarounds.driver_barrier cimport (
    gate_disable,
    gate_enable,
    gate_pause,
    gate_reset,
    gate_resume,
    gate_retire,
)
from cuda_monitor._native.workarounds.entry cimport (
    forget_graphs,
    guards_clear,
    guards_configure,
    start_noting_names,
)
from cuda_monitor._native.buffers.queue_state cimport (
    LANES,
    Lane,
    lane_callbacks,
    lane_claim,
    lane_decode,
    lane_release,
    lane_submit_calls,
    lane_trim,
)
from cuda_monitor._native.buffers.pool cimport Buffer, Queue, pool_clear, queue_pop
from cuda_monitor._native.workarounds.graph_budget cimport ration_charge_forced_flush, ration_renew
from cuda_monitor._native.system cimport (
    atomic_add,
    atomic_get,
    atomic_set,
    peek,
    pthread_cond_broadcast,
    pthread_cond_wait,
    pthread_join,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    pthread_t,
    start_thread,
)
from cuda_monitor._native.buffers.window cimport Cut, Window, cut, window_covers, window_end, window_open
from cuda_monitor._native.abi cimport CUPTI_ACTIVITY_KIND_GRAPH_TRACE

import os
from array import array

from cuda_monitor._errors import UnavailableError, UsageError

cdef size_t SMALLEST_BUFFER = 4 << 10
cdef size_t LARGEST_BUFFER = 1 << 20
cdef int64_t ENABLING_PATIENCE_NS = 250_000_000
cdef int64_t QUIET_NS = 3_000_000
cdef int64_t LONGEST_WITH_GIL_NS = 20_000_000


cdef size_t buffer_size_for(size_t memory) noexcept:
    """Small enough that a tight bound still has a buffer for each of many threads."""
    return min(max(memory // 64 // SMALLEST_BUFFER, 1) * SMALLEST_BUFFER, LARGEST_BUFFER)


cdef Buffer* filling(Lane* lane) noexcept nogil:
    """The shared buffer that takes the next record, if any. Call with the lane's lock."""
    return lane.lent.last if lane.shares else NULL


cdef Buffer* oldest_with_records(Lane* lane) noexcept nogil:
    """Of the buffers that CUPTI holds. Call with the lane's lock."""
    cdef Buffer* buffer = lane.lent.first
    while buffer and peek(buffer.data, 8) == 0:
        buffer = buffer.next
    return buffer


cdef bint holds_records(void* argument) noexcept nogil:
    cdef Lane* lane = <Lane*>argument
    pthread_mutex_lock(&lane.lock)
    cdef Buffer* buffer = oldest_with_records(lane)
    pthread_mutex_unlock(&lane.lock)
    return buffer != NULL


@cython.final
cdef class Collector:
    """Lends buffers to CUPTI, and gives the filled ones to decoders. Its owner must close it.

    With `raw_memory` there is no decoding: filled buffers wait for `take_raw`.
    """

    cdef Lane* lane
    cdef pthread_t thread
    cdef bint decodes
    cdef bytes classic_layout
    cdef Cut watched
    cdef uint64_t checksum, progress
    cdef readonly dict callbacks

    def __init__(self, size_t raw_memory=0):
        cdef Lane* lane = lane_claim()
        cdef int error
        if lane == NULL:
            raise UnavailableError(f"At most {<int>LANES} subscribers can collect buffers at once.")
        pthread_mutex_lock(&lane.lock)
        lane.pool.buffer_size = buffer_size_for(raw_memory)
        lane.pool.allocated = lane.pool.next_serial = 0
        lane.fixed_limit = raw_memory
        lane.submitted = lane.decoded = lane.dropped_calls = lane.classic_words = 0
        lane.ration.uncounted = lane.portion = lane.last_lent_at = 0
        lane.open, lane.shares = True, False
        pthread_mutex_unlock(&lane.lock)
        self.lane = lane
        self.callbacks = {**lane_callbacks(lane), "calls": calls_callback(lane)}
        if not raw_memory:
            error = start_thread(&self.thread, lane_decode, lane)
            if error:
                self.close()
                raise UnavailableError(f"Cannot start the decoding thread: {os.strerror(error)}.")
            self.decodes = True

    cdef Lane* live(self) except NULL:
        if self.lane == NULL:
            raise UsageError("The buffer collector is closed.")
        return self.lane

    cdef Lane* locked(self) except NULL:
        pthread_mutex_lock(&self.live().lock)
        return self.lane

    def log_calls(self, bint on):
        """Whether the subscriber callback logs the API calls that it is told of."""
        atomic_set(&self.live().logging_calls, on)

    def set_guards(self, size_t subscriber, bint is_v2, kernel_launches, graph_launches):
        """Tell the guards their subscriber and the driver's launch calls, before any callback."""
        guards_configure(&self.live().guards, subscriber, is_v2, kernel_launches, graph_launches)

    def note_names(self):
        """Note the name of each kernel that is launched from now on."""
        cdef Lane* lane = self.live()
        with nogil:
            start_noting_names(&lane.guards)

    @property
    def is_noting_names(self):
        return atomic_get(&self.live().guards.noting_names) != 0

    @property
    def saw_launch(self):
        """Whether the subscriber callback was told of a launch since `forget_launches`."""
        return atomic_get(&self.live().guards.saw_launch) != 0

    def forget_launches(self):
        atomic_set(&self.live().guards.saw_launch, False)

    def guard_graphs(self):
        """End graph-level tracing if a graph from before it is launched."""
        atomic_set(&self.live().guards.guarding_graphs, True)

    def forget_graphs(self):
        """Undo `guard_graphs`."""
        forget_graphs(&self.live().guards)

    @property
    def met_old_graph(self):
        return atomic_get(&self.live().guards.met_old_graph) != 0

    def enable_guarded(self, uint32_t kind, bint rationed):
        """Enable a classic kind of GPU work and arm its guards at once. Returns CUPTI's result.

        If `rationed`, all such tracing ends at a graph launch that could fault.
        """
        cdef Lane* lane = self.live()
        cdef bint whole = kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE
        with nogil:
            result = gate_enable(
                kind, &lane.ration.applies if rationed else NULL,
                &lane.guards.met_old_graph if whole else NULL, ENABLING_PATIENCE_NS
            )
        return <int>result

    @property
    def is_rationing(self):
        return atomic_get(&self.live().ration.applies) != 0

    def charge_forced_flush(self):
        """Call before one, for the ration's sake."""
        ration_charge_forced_flush()

    def renew_ration(self):
        """Call after finalizing CUPTI."""
        ration_renew()

    def take_ration_spent(self):
        """Whether the ration has ended the tracing of GPU work since the last call."""
        cdef size_t times = atomic_get(&self.live().ration.times_spent)
        atomic_add(&self.lane.ration.times_spent, -times)
        return times != 0

    def use_gate(self):
        """Have the driver calls that the subscriber callback is told of pass the gate."""
        atomic_set(&self.live().guards.gating, True)
        gate_reset()

    def retire_gate(self):
        """Undo `use_gate`, once no guard is waiting at the gate."""
        cdef Lane* lane = self.live()
        with nogil:
            gate_retire(&lane.guards.gating)

    def pause_calls(self, double patience):
        """Hold new calls at the gate for a moment, and wait for those in progress."""
        with nogil:
            gate_pause(<int64_t>(patience * 1e9))

    def resume_calls(self):
        """Undo `pause_calls`, on the same thread."""
        with nogil:
            gate_resume()

    def disable_alone(self, kinds, double patience):
        """Disable classic kinds while no other thread is in CUDA. False if that was not to be."""
        cdef Lane* lane = self.live()
        cdef bytes packed = array("I", kinds).tobytes()
        cdef const uint32_t* numbers = <const uint32_t*><const char*>packed
        cdef size_t count = len(packed) // 4
        cdef int64_t patience_ns = <int64_t>(patience * 1e9)
        if atomic_get(&lane.guards.gating):
            with nogil:
                done = gate_disable(numbers, count, holds_records, lane, QUIET_NS, patience_ns)
            return done
        # With no callback, the GIL stops Python's threads, and only records show the others.
        gate_reset()
        return gate_disable(numbers, count, holds_records, lane, QUIET_NS, LONGEST_WITH_GIL_NS)

    def set_classic_layout(self, layout):
        """Give the layout that classic buffers lack. Call once, before any is filled."""
        self.classic_layout = bytes(layout)
        cdef Lane* lane = self.locked()
        lane.classic_layout = <const uint32_t*><const char*>self.classic_layout
        lane.classic_words = len(self.classic_layout) // 4
        pthread_mutex_unlock(&lane.lock)

    def share_buffers(self):
        """Say that CUPTI's per-thread buffers are off. Call before the first window opens."""
        self.locked().shares = True
        pthread_mutex_unlock(&self.lane.lock)

    def open_window(self, Decoder decoder not None):
        """Give `decoder` every buffer handed out from now on, and the rest of a shared one.

        If it has a window already, that loses the records which are not decoded yet.
        """
        cdef Lane* lane = self.lock_windows()
        cdef Window* window = self.find(decoder)[0]
        if window == NULL:
            window = <Window*>calloc(1, sizeof(Window))
            if window == NULL:
                self.unlock_windows()
                raise MemoryError
            Py_INCREF(decoder)
            window.next, window.decoder = lane.windows, <void*>decoder
            lane.windows = window
        lane_submit_calls(lane)
        window_open(window, lane.pool.next_serial, filling(lane))
        self.unlock_windows()

    def end_window(self, Decoder decoder not None):
        """Give `decoder` no buffer handed out from now on, and no more of a shared one."""
        cdef Lane* lane = self.lock_windows()
        cdef Window* window = self.find(decoder)[0]
        if window:
            window_end(window, lane.pool.next_serial, filling(lane))
        self.unlock_windows()

    def remove(self, Decoder decoder not None):
        """Give `decoder` nothing more."""
        self.lock_windows()
        cdef Window** link = self.find(decoder)
        cdef Window* window = link[0]
        if window:
            link[0] = window.next
        self.unlock_windows()
        if window:
            atomic_set(&decoder.budget.pool, 0)
            free(window)
            Py_DECREF(decoder)

    cdef Window** find(self, Decoder decoder) noexcept:
        cdef Window** link = &self.lane.windows
        while link[0] and link[0].decoder != <void*>decoder:
            link = &link[0].next
        return link

    cdef Lane* lock_windows(self) except NULL:
        cdef Lane* lane = self.live()
        pthread_mutex_lock(&lane.decoding)  # With the GIL, as in `Decoder.take`.
        pthread_mutex_lock(&lane.lock)
        return lane

    cdef void unlock_windows(self) noexcept:
        """Fit the lane to its present decoders, and unlock it."""
        cdef Lane* lane = self.lane
        cdef Window* window = lane.windows
        cdef size_t memory = 0
        lane.synchronous = False
        while window:
            memory = max(memory, (<Decoder>window.decoder).budget.limit)
            lane.synchronous |= (<Decoder>window.decoder).follows_pointers
            window = window.next
        if memory and lane.pool.buffer_size != buffer_size_for(memory):
            lane.pool.buffer_size = buffer_size_for(memory)
            pool_clear(&lane.pool)
        pthread_mutex_unlock(&lane.lock)
        pthread_mutex_unlock(&lane.decoding)

    def catch_up(self):
        """Wait until all that has come back is decoded. Returns how many calls were dropped."""
        cdef Lane* lane = self.locked()
        lane_submit_calls(lane)
        lane_trim(lane)
        cdef uint64_t turn = lane.submitted
        cdef size_t dropped = lane.dropped_calls
        lane.dropped_calls = 0
        with nogil:
            while lane.decoded < turn:
                pthread_cond_wait(&lane.progress, &lane.lock)
            pthread_mutex_unlock(&lane.lock)
        return dropped

    def next_serial(self):
        """The serial of the next buffer to be handed out."""
        cdef Lane* lane = self.locked()
        cdef uint64_t serial = lane.pool.next_serial
        pthread_mutex_unlock(&lane.lock)
        return serial

    def current_serial(self):
        """The lowest serial of a buffer that may yet take records, once CUPTI has been flushed."""
        cdef Lane* lane = self.locked()
        cdef uint64_t serial = filling(lane).serial if filling(lane) else lane.pool.next_serial
        pthread_mutex_unlock(&lane.lock)
        return serial

    def pending(self, Decoder decoder=None, uint64_t since=0, uint64_t before=UINT64_MAX):
        """How many buffers with records CUPTI still holds, in one decoder's window or in all.

        Only those with a serial from `since` up to `before` count.
        """
        cdef Lane* lane = self.locked()
        cdef Window* window = self.find(decoder)[0]
        cdef Buffer* buffer = lane.lent.first
        cdef size_t count = 0
        while buffer and buffer.serial < before:
            if buffer.serial >= since and (window == NULL or window_covers(window, buffer)):
                count += peek(buffer.data, 8) != 0
            buffer = buffer.next
        pthread_mutex_unlock(&lane.lock)
        return count

    def lent_before(self, Decoder decoder not None):
        """(empty, with records): how many buffers CUPTI holds from before a decoder's window."""
        cdef Lane* lane = self.locked()
        cdef Window* window = self.find(decoder)[0]
        cdef Buffer* buffer = lane.lent.first
        cdef size_t counts[2]
        counts[0] = counts[1] = 0
        while window and buffer and buffer.serial < window.first:
            counts[peek(buffer.data, 8) != 0] += 1
            buffer = buffer.next
        pthread_mutex_unlock(&lane.lock)
        return counts[0], counts[1]

    def fingerprint(self):
        """After a flush: changes if the oldest work made progress. None if CUPTI holds none."""
        cdef Lane* lane = self.locked()
        cdef Buffer* buffer = oldest_with_records(lane)
        if buffer and self.has_progressed(buffer):
            self.progress += 1
        pthread_mutex_unlock(&lane.lock)
        return self.progress if buffer else None

    cdef bint has_progressed(self, const Buffer* buffer) noexcept:
        """CUPTI writes times into the buffer as work ends. Records that it adds do not count."""
        cdef bint is_new = not self.progress or buffer.serial != self.watched.serial
        if not is_new and self.watched.offset:
            if peek(buffer.data, self.watched.offset) == self.checksum:
                return False
        if not self.lane.shares:
            self.watched = Cut(buffer.serial, buffer.filled)
        else:  # Only once a flush has passed it over is it known to hold unfinished work.
            self.watched = Cut(buffer.serial, 0) if is_new else cut(buffer)
        self.checksum = peek(buffer.data, self.watched.offset)
        return True

    def take_raw(self):
        """The filled buffers, each as (its bytes, its layout)."""
        cdef Lane* lane
        cdef Buffer* buffer
        taken = []
        while True:
            lane = self.locked()
            buffer = queue_pop(&lane.ready)
            pthread_mutex_unlock(&lane.lock)
            if buffer == NULL:
                return taken
            try:
                layout = (<char*>buffer.layout)[:4 * buffer.layout_words] if buffer.layout else b""
                taken.append(((<char*>buffer.data)[:buffer.filled], array("I", layout)))
            finally:
                lane_release(self.locked(), buffer)
                pthread_mutex_unlock(&lane.lock)

    def close(self):
        """Stop the thread and free the pool, but for buffers that CUPTI may yet write to."""
        if self.lane == NULL:
            return
        cdef Lane* lane = self.locked()
        lane_submit_calls(lane)
        lane.open = False
        lane.lent = Queue(NULL, NULL)
        pthread_cond_broadcast(&lane.work)
        pthread_mutex_unlock(&lane.lock)
        if self.decodes:
            with nogil:
                pthread_join(self.thread, NULL)
        while lane.windows:
            self.remove(<Decoder>lane.windows.decoder)
        self.take_raw()
        self.log_calls(False)
        atomic_set(&lane.ration.applies, False)
        self.take_ration_spent()
        guards_clear(&lane.guards)
        pool_clear(&self.locked().pool)
        lane.claimed = False
        pthread_mutex_unlock(&lane.lock)
        self.lane = NULL
