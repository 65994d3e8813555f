"""Which buffers, and which part of each, belong to a monitor. The caller does the locking.

A flush closes per-thread buffers, so a window is a run of whole ones. It leaves open a buffer that
all threads share. That one is `filling` here, and the window's edge cuts through it.
"""

from libc.stdint cimport UINT64_MAX

from cuda_monitor._native.buffers.pool cimport UNSEEN
from cuda_monitor._native.decode.decoder cimport ACTIVITY, CALL_LOG, Channel, Decoder
from cuda_monitor._native.decode.plan cimport KIND_BITS, FieldLayout, KindLayout
from cuda_monitor._native.system cimport copy_racing, load32, peek


cdef void window_open(Window* window, uint64_t serial, const PoolBuffer* filling) noexcept nogil:
    """Begin now. `serial` is that of the next buffer, and `filling` may be null."""
    window.first, window.last = serial, UINT64_MAX
    window.head, window.tail = edge_in(filling), edge_in(NULL)


cdef void window_end(Window* window, uint64_t serial, const PoolBuffer* filling) noexcept nogil:
    """End now, unless it has ended."""
    if window.last != UINT64_MAX:
        return
    window.last, window.tail = serial, edge_in(filling)
    if window.head.serial == window.tail.serial and window.head.offset == window.tail.offset:
        window.head = edge_in(NULL)  # Nothing was added, so the buffer need not be waited for.


cdef bint window_covers(const Window* window, const PoolBuffer* buffer) noexcept nogil:
    return window.first <= buffer.serial < window.last or buffer.serial == window.head.serial


cdef ByteRange window_span(
    const Window* window, const PoolBuffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil:
    """The bytes of a filled buffer that are the window's."""
    cdef ByteRange span = ByteRange(0, buffer.filled if window_covers(window, buffer) else 0)
    cdef size_t end
    if window.copied_at and not buffer.is_call_log and buffer.returned_at >= window.copied_at:
        return ByteRange(0, 0)
    if buffer.serial == window.head.serial:
        span.begin = record_from(buffer, window.head.offset, layout, words)
    if span.end and buffer.serial == window.tail.serial:
        end = record_from(buffer, window.tail.offset, layout, words)
        if end >= window.tail.offset:  # Or else the decoder meets a bad record, and counts it.
            span.end = end
    return span


cdef void window_decode(
    const Window* window, const PoolBuffer* buffer, const uint32_t* layout, size_t words,
    RecordProgress least, RecordProgress most
) noexcept nogil:
    """Give the window's decoder its records of a buffer, if their progress is in this range."""
    cdef ByteRange span = window_span(window, buffer, layout, words)
    cdef RecordCursor record = RecordCursor(0, 0, 0, 0)
    while buffer.progress and next_record(&record, buffer, layout, words) and record.at < span.end:
        if not least <= buffer.progress[record.count - 1] <= most:
            decode(window, buffer, ByteRange(span.begin, record.at), layout, words)
            span.begin = max(span.begin, record.at + record.stride)
    if least != UNSEEN:  # What cannot be stepped over is left until the buffer has come back.
        span.end = min(span.end, record.at)
    decode(window, buffer, span, layout, words)


cdef void decode(
    const Window* window, const PoolBuffer* buffer, ByteRange span, const uint32_t* layout,
    size_t words
) noexcept nogil:
    cdef Channel channel = CALL_LOG if buffer.is_call_log else ACTIVITY
    if span.begin < span.end:
        (<Decoder>window.decoder).decode(
            channel, buffer.data + span.begin, span.end - span.begin, layout, words
        )


cdef WindowEdge edge_in(const PoolBuffer* buffer) noexcept nogil:
    """CUPTI zeroes a buffer before its first record, and every record has a nonzero kind."""
    if buffer == NULL:
        return WindowEdge(UINT64_MAX, 0)
    cdef size_t offset = buffer.filled // 8 * 8 if peek(buffer.data, 8) else 0
    while offset and peek(buffer.data + offset - 8, 8) == 0:
        offset -= 8
    return WindowEdge(buffer.serial, offset)


cdef size_t record_from(
    const PoolBuffer* buffer, size_t offset, const uint32_t* layout, size_t words
) noexcept nogil:
    """Where the first record from `offset` on begins, or the first that cannot be stepped over."""
    cdef size_t at = 0, stride
    while at < offset and at + 4 <= buffer.filled:
        stride = stride_of(load32(buffer.data + at), layout, words)
        if stride == 0:
            return at
        at += stride
    return min(at, buffer.filled)


cdef bint next_record(
    RecordCursor* cursor, const PoolBuffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil:
    """Step on. False if no whole record of a known kind comes next."""
    cdef uint32_t kind = 0
    cursor.at += cursor.stride
    if cursor.at + sizeof(kind) <= buffer.filled:
        copy_racing(<uint8_t*>&kind, buffer.data + cursor.at, sizeof(kind))
    if kind != cursor.kind:
        cursor.kind, cursor.stride = kind, stride_of(kind, layout, words) if kind else 0
    cursor.count += 1
    return sizeof(kind) <= cursor.stride <= buffer.filled - cursor.at


cdef size_t stride_of(uint32_t kind, const uint32_t* layout, size_t words) noexcept nogil:
    """The size of a record of this kind, finished or not. 0 if the layout lacks the kind."""
    cdef const KindLayout* entry
    cdef size_t at = 0
    while at + sizeof(KindLayout) // 4 <= words:
        entry = <const KindLayout*>(layout + at)
        if entry.kind == kind & KIND_BITS:
            return entry.stride
        at += (sizeof(KindLayout) + entry.field_count * sizeof(FieldLayout)) // 4
    return 0
