from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t


cdef extern from "cuda_monitor/_native/decode/hot_loop.h" nogil:
    enum:
        CACHE_SIZE "CM_CACHE_SIZE"

    ctypedef struct Move "cm_move":
        uint8_t mask[16]
        uint32_t source
        uint32_t target

    ctypedef struct Cached "cm_cached":
        uint64_t pointer
        uint32_t id

    ctypedef struct Cursor "cm_cursor":
        const uint8_t* record
        uint8_t* row
        int64_t last_start
        bint tidy

    ctypedef struct RecordRun "cm_run":
        const Move* moves
        size_t stride
        size_t row_size
        Cached* cache
        size_t string_source
        size_t string_target

    Cached* cache_entry "cm_cache_entry" (Cached* cache, uint64_t pointer)
    void copy_run "cm_copy_run" (size_t move_count, RecordRun run, Cursor* cursor, size_t most)
