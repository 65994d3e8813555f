"""Which buffers, and which part of each, belong to a monitor. The caller does the locking.

A flush closes per-thread buffers, so a window is a run of whole ones. It leaves open a buffer that
all threads share. That one is `filling` here, and the window's edge cuts through it.
"""

from libc.stdint cimport UINT64_MAX

from cuda_monitor._native.decode.plan cimport FieldLayout, KindLayout
from cuda_monitor._native.system cimport load32, peek


cdef void window_open(Window* window, uint64_t serial, const Buffer* filling) noexcept nogil:
    """Begin now. `serial` is that of the next buffer, and `filling` may be null."""
    window.first, window.last = serial, UINT64_MAX
    window.head, window.tail = cut(filling), cut(NULL)


cdef void window_end(Window* window, uint64_t serial, const Buffer* filling) noexcept nogil:
    """End now, unless it has ended."""
    if window.last != UINT64_MAX:
        return
    window.last, window.tail = serial, cut(filling)
    if window.head.serial == window.tail.serial and window.head.offset == window.tail.offset:
        window.head = cut(NULL)  # Nothing was added, so there is no need to wait for the buffer.


cdef bint window_covers(const Window* window, const Buffer* buffer) noexcept nogil:
    return window.first <= buffer.serial < window.last or buffer.serial == window.head.serial


cdef Span window_span(
    const Window* window, const Buffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil:
    """The bytes of a filled buffer that are the window's."""
    cdef Span span = Span(0, buffer.filled if window_covers(window, buffer) else 0)
    cdef size_t end
    if buffer.serial == window.head.serial:
        span.begin = record_from(buffer, window.head.offset, layout, words)
    if span.end and buffer.serial == window.tail.serial:
        end = record_from(buffer, window.tail.offset, layout, words)
        if end >= window.tail.offset:  # Or else the decoder meets a bad record, and counts it.
            span.end = end
    return span


cdef Cut cut(const Buffer* buffer) noexcept nogil:
    """CUPTI zeroes a buffer before its first record, and every record has a nonzero kind."""
    if buffer == NULL:
        return Cut(UINT64_MAX, 0)
    cdef size_t offset = buffer.filled // 8 * 8 if peek(buffer.data, 8) else 0
    while offset and peek(buffer.data + offset - 8, 8) == 0:
        offset -= 8
    return Cut(buffer.serial, offset)


cdef size_t record_from(
    const Buffer* buffer, size_t offset, const uint32_t* layout, size_t words
) noexcept nogil:
    """Where the first record from `offset` on begins, or the first that cannot be stepped over."""
    cdef size_t at = 0, stride
    while at < offset and at + 4 <= buffer.filled:
        stride = stride_of(buffer.data + at, layout, words)
        if stride == 0:
            return at
        at += stride
    return min(at, buffer.filled)


cdef size_t stride_of(const uint8_t* record, const uint32_t* layout, size_t words) noexcept nogil:
    cdef const KindLayout* kind
    cdef size_t at = 0
    while at + sizeof(KindLayout) // 4 <= words:
        kind = <const KindLayout*>(layout + at)
        if kind.kind == load32(record):
            return kind.stride
        at += (sizeof(KindLayout) + kind.field_count * sizeof(FieldLayout)) // 4
    return 0
