"""Reads the records in buffers that CUPTI still holds.

It keeps a buffer until all the work in it has finished, which on a busy GPU can take any time, and
all later buffers with it. But each flush writes the times of finished work into them, and clears a
bit in those records' kinds.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from cuda_monitor._native.buffers.pool cimport DUE, TAKEN, UNSEEN, list_push, pool_adopt
from cuda_monitor._native.buffers.window cimport RecordCursor, Window, next_record, window_decode
from cuda_monitor._native.decode.plan cimport KIND_BITS
from cuda_monitor._native.system cimport (
    copy_racing,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    steady,
    store32,
)

cdef int64_t LONG_HELD_NS = 200_000_000
# A record may be half written at one look, so it is taken only if it was finished at the last too.
cdef int64_t BETWEEN_LOOKS_NS = 80_000_000
cdef size_t MOST_BYTES_A_LOOK = 8 << 20  # The oldest work is the next to finish.


cdef uint32_t* copy_held_layout(const QueueState* queue, size_t* words) noexcept nogil:
    """That of the held buffers, for the caller to free. Call with the queue's lock."""
    words[0] = queue.classic_words or queue.latest_words
    cdef uint32_t* layout = <uint32_t*>malloc(4 * words[0] + 1)
    if layout and words[0]:
        memcpy(
            layout, queue.classic_layout if queue.classic_words else queue.latest_layout,
            4 * words[0]
        )
    return layout


cdef bint copy_records(
    const PoolBuffer* buffer, ByteRange span, const uint32_t* layout, size_t words, Copies* copies
) noexcept nogil:
    """Copy those that have not been taken. False once there is no room for more."""
    cdef RecordCursor record = RecordCursor(0, 0, 0, 0)
    cdef uint8_t* target
    while next_record(&record, buffer, layout, words) and record.at < span.end:
        if record.at < span.begin or buffer.progress and buffer.progress[record.count - 1] == TAKEN:
            continue
        if copies.finished + copies.unfinished + record.stride > copies.half:
            return False
        if record.kind == record.kind & KIND_BITS:
            target = copies.data + copies.finished
            copies.finished += record.stride
        else:
            target = copies.data + copies.half + copies.unfinished
            copies.unfinished += record.stride
        copy_racing(target, buffer.data + record.at, record.stride)
        store32(target, record.kind & KIND_BITS)
    return True


cdef void take_finished(QueueState* queue) noexcept nogil:
    """Decode the finished records of the buffers that have been held for long.

    Call after a flush, with no lock held.
    """
    cdef int64_t now = steady()
    cdef uint32_t* layout = NULL
    cdef size_t words = 0, looked = 0
    cdef PoolBuffer* buffer = NULL
    # This lock keeps a buffer that comes back meanwhile from being decoded, and so from reuse.
    pthread_mutex_lock(&queue.decoding)
    while now - queue.last_looked_at >= BETWEEN_LOOKS_NS:
        pthread_mutex_lock(&queue.lock)
        if buffer == NULL:
            buffer, layout = queue.lent.first, copy_held_layout(queue, &words)
        else:  # One that has come back is on another list, and then the next look goes on.
            buffer = buffer.next if buffer.returned_at < buffer.lent_at else NULL
        pthread_mutex_unlock(&queue.lock)
        if buffer and layout and now - buffer.lent_at > LONG_HELD_NS and looked < MOST_BYTES_A_LOOK:
            looked += take_from(buffer, queue.windows, layout, words)
        else:
            queue.last_looked_at = now
    pthread_mutex_unlock(&queue.decoding)
    free(layout)


cdef size_t take_from(
    PoolBuffer* buffer, const Window* window, const uint32_t* layout, size_t words
) noexcept nogil:
    """Returns how many bytes it has looked through."""
    cdef RecordCursor first = RecordCursor(buffer.taken_bytes, 0, buffer.taken_count, 0)
    cdef RecordCursor record = first
    cdef bint is_any_due = False
    while next_record(&record, buffer, layout, words):
        if record.kind != record.kind & KIND_BITS:
            continue
        if buffer.progress == NULL:
            buffer.progress = new_progress(buffer)
        if buffer.progress and buffer.progress[record.count - 1] < DUE:
            buffer.progress[record.count - 1] += 1
            is_any_due |= buffer.progress[record.count - 1] == DUE
    while is_any_due and window:
        if not window.copied_at:
            window_decode(window, buffer, layout, words, DUE, DUE)
        window = window.next
    cdef size_t looked = record.at - first.at, end = record.at
    record = first
    while is_any_due and next_record(&record, buffer, layout, words) and record.at < end:
        if buffer.progress[record.count - 1] == DUE:
            buffer.progress[record.count - 1] = TAKEN
        if buffer.progress[record.count - 1] == TAKEN and record.at == buffer.taken_bytes:
            buffer.taken_bytes, buffer.taken_count = record.at + record.stride, record.count
    return looked


cdef uint8_t* new_progress(const PoolBuffer* buffer) noexcept nogil:
    """No record is smaller than its kind."""
    return <uint8_t*>calloc(buffer.size // sizeof(uint32_t) + 1, 1)


cdef void adopt_buffer(
    QueueState* queue, uint8_t* data, size_t size, const uint8_t* is_taken, size_t count
) noexcept nogil:
    """Take over a buffer that the injected library has lent, but not the records that it took."""
    pthread_mutex_lock(&queue.lock)
    cdef PoolBuffer* buffer = pool_adopt(&queue.pool, data, size)
    if buffer:
        buffer.filled, buffer.lent_at, buffer.progress = size, steady(), new_progress(buffer)
        for number in range(count if buffer.progress else 0):
            buffer.progress[number] = TAKEN if is_taken[number] else UNSEEN
        list_push(&queue.lent, buffer)
    pthread_mutex_unlock(&queue.lock)


ADOPT_BUFFER = <size_t>adopt_buffer
