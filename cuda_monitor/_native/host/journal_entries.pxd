from libc.stdint cimport int64_t

from cuda_monitor._native.decode.decoder cimport Decoder
from cuda_monitor._native.host.scopes cimport ScopeLog


cdef enum:
    NAME_BYTES = 256


# A series of chunks, each a line "name size" and that many bytes, as in a spool.
cdef struct Segment:
    char* data
    size_t size


# The rows of one batch, which is still growing or else is being saved.
cdef struct Entry:
    Entry* next
    Segment unwritten
    int64_t began
    int64_t ended  # 0 until the batch is taken.
    bint shows_use
    bint has_failed
    size_t compilation_changes
    # The rest is for the writer alone.
    char name[NAME_BYTES]
    size_t written_segments
    size_t written_nodes
    size_t written_texts
    size_t written_label_changes


cdef bint add_chunk(
    Segment* segment, const char* name, const void* data, size_t size
) noexcept nogil
cdef void follow(Decoder source, ScopeLog scopes, signs_of_use, int64_t began) except *
cdef void unfollow() noexcept
cdef void copy_new_rows() noexcept nogil
cdef void set_compilations(Segment content) noexcept nogil
cdef int64_t last_taken_at() noexcept nogil
cdef Entry* entry_after(const Entry* entry) noexcept nogil
cdef bint take_unwritten(Entry* entry, Segment* segment) noexcept nogil
cdef void give_up(Entry* entry) noexcept nogil
cdef void add_to_oldest(const char* name, Segment content) noexcept nogil
cdef Entry* remove_taken_entry(int64_t until) noexcept nogil
