from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cuda_monitor._native.buffers.pool cimport PoolBuffer, RecordProgress


# A place between two records of a buffer that CUPTI was still filling.
cdef struct WindowEdge:
    uint64_t serial
    size_t offset


# The records that belong to one decoder: those in the buffers with first <= serial < last. The
# window begins earlier, at `head`, and ends sooner, at `tail`, if those fall in a shared buffer.
cdef struct Window:
    Window* next
    void* decoder
    uint64_t first
    uint64_t last
    WindowEdge head
    WindowEdge tail
    int64_t copied_at  # When the records that CUPTI held were copied for it, or 0.


cdef struct ByteRange:
    size_t begin
    size_t end


# A way through the records of a buffer, which CUPTI may be adding to. It begins as all zeros.
cdef struct RecordCursor:
    size_t at
    size_t stride
    size_t count  # How many records it has met, the present one included.
    uint32_t kind


cdef WindowEdge edge_in(const PoolBuffer* buffer) noexcept nogil
cdef void window_open(Window* window, uint64_t serial, const PoolBuffer* filling) noexcept nogil
cdef void window_end(Window* window, uint64_t serial, const PoolBuffer* filling) noexcept nogil
cdef bint window_covers(const Window* window, const PoolBuffer* buffer) noexcept nogil
cdef ByteRange window_span(
    const Window* window, const PoolBuffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil
cdef void window_decode(
    const Window* window, const PoolBuffer* buffer, const uint32_t* layout, size_t words,
    RecordProgress least, RecordProgress most
) noexcept nogil
cdef size_t stride_of(uint32_t kind, const uint32_t* layout, size_t words) noexcept nogil
cdef bint next_record(
    RecordCursor* cursor, const PoolBuffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil
