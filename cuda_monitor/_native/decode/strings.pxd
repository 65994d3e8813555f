from libc.stdint cimport int64_t, uint32_t

from cuda_monitor._native.buffers.memory cimport Block, Budget


cdef struct StringTable:
    Block text   # For each string: its id, its length, its bytes.
    Block slots  # A hash table of offsets into `text`, plus one.
    uint32_t count


cdef int64_t intern(StringTable* table, Budget budget, const char* text) noexcept nogil
cdef list strings_take(StringTable* table, Budget budget)
