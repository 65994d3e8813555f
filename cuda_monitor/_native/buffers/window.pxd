from libc.stdint cimport uint8_t, uint32_t, uint64_t

from cuda_monitor._native.buffers.pool cimport Buffer


# A place between two records of a buffer that CUPTI was still filling.
cdef struct Cut:
    uint64_t serial
    size_t offset


# A decoder, and its buffers: those with first <= serial < last, less what follows `tail`, and
# what follows `head` in an earlier one.
cdef struct Window:
    Window* next
    void* decoder
    uint64_t first
    uint64_t last
    Cut head
    Cut tail


cdef struct Span:
    size_t begin
    size_t end


cdef Cut cut(const Buffer* buffer) noexcept nogil
cdef void window_open(Window* window, uint64_t serial, const Buffer* filling) noexcept nogil
cdef void window_end(Window* window, uint64_t serial, const Buffer* filling) noexcept nogil
cdef bint window_covers(const Window* window, const Buffer* buffer) noexcept nogil
cdef Span window_span(
    const Window* window, const Buffer* buffer, const uint32_t* layout, size_t words
) noexcept nogil
cdef size_t stride_of(const uint8_t* record, const uint32_t* layout, size_t words) noexcept nogil
