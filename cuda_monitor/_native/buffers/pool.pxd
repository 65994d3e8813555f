from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t


# How far a record has come while CUPTI holds its buffer: see `held.pyx`.
cdef enum RecordProgress:
    UNSEEN
    SEEN_FINISHED
    DUE
    TAKEN


cdef struct PoolBuffer:
    PoolBuffer* next
    uint8_t* data
    size_t size
    size_t filled  # While it is lent, how much CUPTI may fill.
    uint64_t serial  # Counts up in the order in which buffers were handed out.
    int64_t lent_at
    int64_t returned_at
    uint8_t* progress  # A `RecordProgress` for each record in turn, or null if all are unseen.
    size_t taken_bytes  # All the records before this offset are taken.
    size_t taken_count
    bint is_call_log
    uint32_t* layout
    size_t layout_words


cdef struct BufferList:
    PoolBuffer* first
    PoolBuffer* last


cdef struct Pool:
    size_t buffer_size
    size_t allocated
    uint64_t next_serial
    BufferList idle
    size_t idle_count
    BufferList retired  # Still mapped, but with no memory behind them.
    size_t retired_count


cdef void list_push(BufferList* buffers, PoolBuffer* buffer) noexcept nogil
cdef PoolBuffer* list_pop(BufferList* buffers) noexcept nogil
cdef PoolBuffer* list_remove(BufferList* buffers, const uint8_t* data) noexcept nogil
cdef PoolBuffer* pool_acquire(Pool* pool, size_t limit) noexcept nogil
cdef PoolBuffer* pool_adopt(Pool* pool, uint8_t* data, size_t size) noexcept nogil
cdef void pool_release(Pool* pool, PoolBuffer* buffer) noexcept nogil
cdef void pool_trim(Pool* pool) noexcept nogil
cdef void pool_clear(Pool* pool) noexcept nogil
