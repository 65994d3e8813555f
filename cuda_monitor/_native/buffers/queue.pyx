"""`BufferQueue`: lends buffers to CUPTI, and passes the filled ones to each window's decoder."""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc

from cuda_monitor._native.buffers.held cimport (
    Copies,
    copy_held_layout,
    copy_records,
    take_finished,
)
from cuda_monitor._native.buffers.queue_state cimport (
    QUEUES,
    QueueHooks,
    queue_callbacks,
    queue_catch_up,
    queue_claim,
    queue_decode,
    queue_release,
    queue_submit_calls,
)
from cuda_monitor._native.buffers.pool cimport BufferList, pool_clear, list_pop
from cuda_monitor._native.system cimport (
    atomic_set,
    peek,
    pthread_cond_broadcast,
    pthread_join,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    start_thread,
    steady,
)
from cuda_monitor._native.buffers.window cimport (
    ByteRange,
    edge_in,
    window_covers,
    window_end,
    window_open,
    window_span,
)

import os
from array import array

from cuda_monitor._errors import UnavailableError, UsageError

cdef size_t SMALLEST_BUFFER = 4 << 10
cdef size_t LARGEST_BUFFER = 1 << 20
# Serials differ between queues too, so that one from a closed queue names no later buffer.
cdef uint64_t SERIALS_PER_QUEUE = <uint64_t>1 << 40
cdef uint64_t queues_made


cdef size_t buffer_size_for(size_t memory) noexcept:
    """Small enough that a tight bound still has a buffer for each of many threads."""
    return min(max(memory // 64 // SMALLEST_BUFFER, 1) * SMALLEST_BUFFER, LARGEST_BUFFER)


cdef PoolBuffer* filling(QueueState* queue) noexcept nogil:
    """The shared buffer that takes the next record, if any. Call with the queue's lock."""
    return queue.lent.last if queue.shares else NULL


cdef PoolBuffer* oldest_with_records(QueueState* queue) noexcept nogil:
    """The oldest buffer that CUPTI holds and has written to. Call with the queue's lock."""
    cdef PoolBuffer* buffer = queue.lent.first
    while buffer and peek(buffer.data, 8) == 0:
        buffer = buffer.next
    return buffer


cdef size_t length(const BufferList* buffers) noexcept nogil:
    cdef size_t count = 0
    cdef const PoolBuffer* buffer = buffers.first
    while buffer:
        count, buffer = count + 1, buffer.next
    return count


@cython.final
cdef class BufferQueue:
    """Lends buffers to CUPTI, and gives the filled ones to decoders. Its owner must close it.

    With `raw_memory` there is no decoding: filled buffers wait for `take_raw`.
    """

    def __init__(self, size_t raw_memory=0):
        global queues_made
        cdef QueueState* queue = queue_claim()
        cdef int error
        if queue == NULL:
            raise UnavailableError(f"At most {<int>QUEUES} subscribers can get buffers at once.")
        pthread_mutex_lock(&queue.lock)
        queue.pool.buffer_size = buffer_size_for(raw_memory)
        queue.pool.allocated = 0
        queues_made += 1
        queue.pool.next_serial = queues_made * SERIALS_PER_QUEUE
        queue.fixed_limit = raw_memory
        queue.submitted = queue.decoded = queue.dropped_calls = queue.classic_words = 0
        queue.returned = queue.portion = queue.last_lent_at = 0
        queue.open, queue.shares = True, False
        pthread_mutex_unlock(&queue.lock)
        self.queue = queue
        self.callbacks = queue_callbacks(queue)
        if not raw_memory:
            error = start_thread(&self.thread, queue_decode, queue)
            if error:
                self.close()
                raise UnavailableError(f"Cannot start the decoding thread: {os.strerror(error)}.")
            self.decodes = True

    cdef QueueState* live(self) except NULL:
        if self.queue == NULL:
            raise UsageError("The buffer queue is closed.")
        return self.queue

    cdef QueueState* locked(self) except NULL:
        pthread_mutex_lock(&self.live().lock)
        return self.queue

    def set_classic_layout(self, layout):
        """Give the layout that classic buffers lack. Call once, before any is filled."""
        self.classic_layout = bytes(layout)
        cdef QueueState* queue = self.locked()
        queue.classic_layout = <const uint32_t*><const char*>self.classic_layout
        queue.classic_words = len(self.classic_layout) // 4
        pthread_mutex_unlock(&queue.lock)

    def share_buffers(self):
        """Say that CUPTI's per-thread buffers are off. Call before the first window opens."""
        self.locked().shares = True
        pthread_mutex_unlock(&self.queue.lock)

    def open_window(self, Decoder decoder not None):
        """Give `decoder` every buffer handed out from now on, and the rest of a shared one.

        If it has a window already, that loses the records which are not decoded yet.
        """
        cdef QueueState* queue = self.lock_windows()
        cdef Window* window = self.find(decoder)[0]
        if window == NULL:
            window = <Window*>calloc(1, sizeof(Window))
            if window == NULL:
                self.unlock_windows()
                raise MemoryError
            Py_INCREF(decoder)
            window.next, window.decoder = queue.windows, <void*>decoder
            queue.windows = window
        queue_submit_calls(queue)
        window_open(window, queue.pool.next_serial, filling(queue))
        self.unlock_windows()

    def end_window(self, Decoder decoder not None):
        """Give `decoder` no buffer handed out from now on, and no more of a shared one."""
        cdef QueueState* queue = self.lock_windows()
        cdef Window* window = self.find(decoder)[0]
        if window:
            window_end(window, queue.pool.next_serial, filling(queue))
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
        cdef Window** link = &self.queue.windows
        while link[0] and link[0].decoder != <void*>decoder:
            link = &link[0].next
        return link

    cdef QueueState* lock_windows(self) except NULL:
        cdef QueueState* queue = self.live()
        pthread_mutex_lock(&queue.decoding)  # With the GIL, as in `Decoder.take`.
        pthread_mutex_lock(&queue.lock)
        return queue

    cdef void unlock_windows(self) noexcept:
        """Fit the queue to its present decoders, and unlock it."""
        cdef QueueState* queue = self.queue
        cdef Window* window = queue.windows
        cdef size_t memory = 0
        queue.synchronous = False
        while window:
            memory = max(memory, (<Decoder>window.decoder).budget.limit)
            queue.synchronous |= (<Decoder>window.decoder).follows_pointers
            window = window.next
        if memory and queue.pool.buffer_size != buffer_size_for(memory):
            queue.pool.buffer_size = buffer_size_for(memory)
            pool_clear(&queue.pool)
        pthread_mutex_unlock(&queue.lock)
        pthread_mutex_unlock(&queue.decoding)

    def catch_up(self):
        """Wait until all that has come back is decoded. Returns how many calls were dropped."""
        cdef QueueState* queue = self.live()
        with nogil:
            queue_catch_up(queue)
        cdef size_t dropped = self.locked().dropped_calls
        queue.dropped_calls = 0
        pthread_mutex_unlock(&queue.lock)
        return dropped

    def take_finished(self):
        """After a flush, decode the finished work in buffers that CUPTI has held for long."""
        cdef QueueState* queue = self.live()
        with nogil:
            take_finished(queue)

    def next_serial(self):
        """The serial of the next buffer to be handed out."""
        cdef QueueState* queue = self.locked()
        cdef uint64_t serial = queue.pool.next_serial
        pthread_mutex_unlock(&queue.lock)
        return serial

    def current_serial(self):
        """The lowest serial of a buffer that may yet take records, once CUPTI has been flushed."""
        cdef QueueState* queue = self.locked()
        cdef uint64_t serial = filling(queue).serial if filling(queue) else queue.pool.next_serial
        pthread_mutex_unlock(&queue.lock)
        return serial

    def pool_bytes(self):
        """The size of all its buffers together."""
        cdef QueueState* queue = self.locked()
        cdef size_t allocated = queue.pool.allocated
        pthread_mutex_unlock(&queue.lock)
        return allocated

    def returned_count(self):
        """How many buffers CUPTI has given back so far."""
        cdef uint64_t count = self.locked().returned
        pthread_mutex_unlock(&self.queue.lock)
        return count

    def held(self, Decoder decoder=None):
        """The serials of the buffers with records that CUPTI holds, in one window or in all."""
        cdef QueueState* queue = self.locked()
        cdef Window* window = self.find(decoder)[0]
        cdef PoolBuffer* buffer = queue.lent.first
        cdef size_t count = 0
        # No Python object may be made under the lock: that could run a finalizer.
        cdef uint64_t* serials = <uint64_t*>calloc(length(&queue.lent) + 1, sizeof(uint64_t))
        while buffer and serials:
            if (window == NULL or window_covers(window, buffer)) and peek(buffer.data, 8):
                serials[count] = buffer.serial
                count += 1
            buffer = buffer.next
        pthread_mutex_unlock(&queue.lock)
        if serials == NULL:
            raise MemoryError
        try:
            return [serials[i] for i in range(count)]
        finally:
            free(serials)

    def copy_held(self, size_t most_bytes, Decoder decoder=None):
        """Copies of the oldest records that CUPTI holds: (finished, unfinished, their layout).

        Those that `take_finished` has decoded are left out. The layout is empty if no v2 buffer has
        brought one yet. With a decoder, only the records in its window are copied, and it does not
        get those buffers when they come back.
        """
        cdef Copies copies = Copies(<uint8_t*>malloc(2 * most_bytes), most_bytes, 0, 0)
        cdef QueueState* queue = self.lock_windows()
        cdef Window* window = self.find(decoder)[0]
        cdef ByteRange span
        cdef size_t words
        cdef uint32_t* layout = copy_held_layout(queue, &words)
        cdef PoolBuffer* buffer = queue.lent.first
        if copies.data and layout and words:
            while buffer:
                span = ByteRange(0, buffer.filled)
                if window:
                    span = window_span(window, buffer, layout, words)
                if not copy_records(buffer, span, layout, words, &copies):
                    break
                buffer = buffer.next
            if window:
                window.copied_at = steady()
        self.unlock_windows()
        try:
            if copies.data == NULL or layout == NULL:
                raise MemoryError
            return (
                (<char*>copies.data)[:copies.finished],
                (<char*>copies.data + most_bytes)[:copies.unfinished],
                array("I", (<char*>layout)[:4 * words]),
            )
        finally:
            free(copies.data)
            free(layout)

    def lent_before(self, Decoder decoder not None):
        """(empty, with records): how many buffers CUPTI holds from before a decoder's window."""
        cdef QueueState* queue = self.locked()
        cdef Window* window = self.find(decoder)[0]
        cdef PoolBuffer* buffer = queue.lent.first
        cdef size_t counts[2]
        counts[0] = counts[1] = 0
        while window and buffer and buffer.serial < window.first:
            counts[peek(buffer.data, 8) != 0] += 1
            buffer = buffer.next
        pthread_mutex_unlock(&queue.lock)
        return counts[0], counts[1]

    def fingerprint(self):
        """A number that differs from the last if the oldest unfinished work has made progress.

        Call after a flush. None if CUPTI holds no record.
        """
        cdef QueueState* queue = self.locked()
        cdef PoolBuffer* buffer = oldest_with_records(queue)
        if buffer and self.has_progressed(buffer):
            self.progress += 1
        pthread_mutex_unlock(&queue.lock)
        return self.progress if buffer else None

    cdef bint has_progressed(self, const PoolBuffer* buffer) noexcept:
        """CUPTI writes times into the buffer as work ends. Records that it adds do not count."""
        cdef bint is_new = not self.progress or buffer.serial != self.watched.serial
        if not is_new and self.watched.offset:
            if peek(buffer.data, self.watched.offset) == self.checksum:
                return False
        if not self.queue.shares:
            self.watched = WindowEdge(buffer.serial, buffer.filled)
        else:  # Only once a flush has passed it over is it known to hold unfinished work.
            self.watched = WindowEdge(buffer.serial, 0) if is_new else edge_in(buffer)
        self.checksum = peek(buffer.data, self.watched.offset)
        return True

    def take_raw(self):
        """The filled buffers, each as (its bytes, its layout)."""
        cdef QueueState* queue
        cdef PoolBuffer* buffer
        taken = []
        while True:
            queue = self.locked()
            buffer = list_pop(&queue.ready)
            pthread_mutex_unlock(&queue.lock)
            if buffer == NULL:
                return taken
            try:
                layout = (<char*>buffer.layout)[:4 * buffer.layout_words] if buffer.layout else b""
                taken.append(((<char*>buffer.data)[:buffer.filled], array("I", layout)))
            finally:
                queue_release(self.locked(), buffer)
                pthread_mutex_unlock(&queue.lock)

    def close(self):
        """Stop the thread and free the pool, but for buffers that CUPTI may yet write to."""
        if self.queue == NULL:
            return
        cdef QueueState* queue = self.locked()
        queue_submit_calls(queue)
        queue.open = False
        queue.lent = BufferList(NULL, NULL)
        pthread_cond_broadcast(&queue.work)
        pthread_mutex_unlock(&queue.lock)
        if self.decodes:
            with nogil:
                pthread_join(self.thread, NULL)
        while queue.windows:
            self.remove(<Decoder>queue.windows.decoder)
        self.take_raw()
        pool_clear(&self.locked().pool)
        free(queue.latest_layout)
        queue.latest_layout, queue.latest_words = NULL, 0
        queue.hooks = QueueHooks(NULL, NULL, NULL)
        queue.claimed = False
        pthread_mutex_unlock(&queue.lock)
        self.queue = NULL
