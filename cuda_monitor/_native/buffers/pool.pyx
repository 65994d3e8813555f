"""A bounded pool of recycled buffers, and lists of them. The caller does the locking.

CUPTI can hand a buffer back while a thread that lost its core is about to write a record there.
So a buffer rests before it is lent again, and stays mapped for a while after it is given up.
"""

from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.mman cimport (
    MADV_DONTNEED,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)

from cuda_monitor._native.buffers.memory cimport SLACK
from cuda_monitor._native.system cimport steady

# CUPTI returns buffers in bursts, and making them anew costs the launching thread page faults.
cdef size_t MOST_IDLE = 48
cdef size_t MOST_RETIRED = 2048
cdef size_t PAGE = 4 << 10
cdef int64_t REST_NS = 250_000_000
cdef int64_t MAPPED_NS = 5_000_000_000


cdef void list_push(BufferList* buffers, PoolBuffer* buffer) noexcept nogil:
    list_insert(buffers, buffers.last if buffers.first else NULL, buffer)


cdef void list_insert(BufferList* buffers, PoolBuffer* after, PoolBuffer* buffer) noexcept nogil:
    """With `after` null, the buffer comes first."""
    cdef PoolBuffer** link = &after.next if after else &buffers.first
    buffer.next = link[0]
    link[0] = buffer
    if buffer.next == NULL:
        buffers.last = buffer


cdef PoolBuffer* list_pop(BufferList* buffers) noexcept nogil:
    return list_remove(buffers, buffers.first.data) if buffers.first else NULL


cdef PoolBuffer* list_remove(BufferList* buffers, const uint8_t* data) noexcept nogil:
    """Take out the buffer with this memory. Null if it is not there: it may be another tool's."""
    cdef PoolBuffer* previous = NULL
    cdef PoolBuffer* buffer = buffers.first
    while buffer and buffer.data != data:
        previous = buffer
        buffer = buffer.next
    if buffer:
        if previous:
            previous.next = buffer.next
        else:
            buffers.first = buffer.next
        if buffers.last == buffer:
            buffers.last = previous
    return buffer


cdef PoolBuffer* pool_acquire(Pool* pool, size_t limit) noexcept nogil:
    """A buffer whose first bytes are zero, or null if that would take the pool past `limit`."""
    cdef PoolBuffer* buffer = last_rested(pool)
    cdef size_t size = pool.buffer_size
    if buffer:
        list_remove(&pool.idle, buffer.data)
        pool.idle_count -= 1
        memset(buffer.data, 0, 8)
    else:
        # Each flush strands a nearly empty buffer behind unfinished work. Make those go further.
        if pool_in_use(pool) >= limit // 8:
            size = max(size // 16 // PAGE * PAGE, PAGE)
        while pool.idle_count and pool.allocated + size > limit // 4:
            retire(pool, take_idle(pool))
        if pool.allocated + size <= limit:
            buffer = allocate(size)
            pool.allocated += size if buffer else 0
    if buffer:
        buffer.serial = pool.next_serial
        buffer.filled = 0
        buffer.is_call_log = False
        pool.next_serial += 1
    return buffer


cdef PoolBuffer* pool_adopt(Pool* pool, uint8_t* data, size_t size) noexcept nogil:
    """A buffer for memory that another has mapped, with `SLACK` to spare, and now gives up."""
    cdef PoolBuffer* buffer = <PoolBuffer*>calloc(1, sizeof(PoolBuffer))
    if buffer:
        buffer.data, buffer.size, buffer.serial = data, size, pool.next_serial
        pool.next_serial += 1
        pool.allocated += size + SLACK
    return buffer


cdef PoolBuffer* last_rested(const Pool* pool) noexcept nogil:
    """Lending this one leaves spare buffers alone, and those of a start are mostly untouched."""
    cdef int64_t rested_by = steady() - REST_NS
    cdef PoolBuffer* rested = NULL
    cdef PoolBuffer* buffer = pool.idle.first
    while buffer and buffer.returned_at <= rested_by:
        rested, buffer = buffer, buffer.next
    return rested


cdef PoolBuffer* allocate(size_t size) noexcept nogil:
    # Mapped, so that the memory of a burst goes back to the system.
    cdef PoolBuffer* buffer = <PoolBuffer*>calloc(1, sizeof(PoolBuffer))
    cdef void* data = MAP_FAILED
    if buffer:
        data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if data == MAP_FAILED:
        free(buffer)
        return NULL
    buffer.data = <uint8_t*>data
    buffer.size = size - SLACK
    return buffer


cdef void pool_release(Pool* pool, PoolBuffer* buffer) noexcept nogil:
    free(buffer.layout)
    free(buffer.progress)
    buffer.layout, buffer.progress = NULL, NULL
    buffer.layout_words = buffer.taken_bytes = buffer.taken_count = 0
    buffer.returned_at = 0 if buffer.is_call_log else steady()
    if buffer.size + SLACK != pool.buffer_size:
        retire(pool, buffer)
        return
    if buffer.is_call_log:  # It needs no rest, so it is the next to be lent.
        list_insert(&pool.idle, last_rested(pool), buffer)
    else:
        list_push(&pool.idle, buffer)
    pool.idle_count += 1


cdef void pool_trim(Pool* pool) noexcept nogil:
    """Give up what is left over from a burst."""
    while pool.idle_count > MOST_IDLE and age(pool.idle.first) > 4 * REST_NS:
        retire(pool, take_idle(pool))


cdef void pool_clear(Pool* pool) noexcept nogil:
    while pool.idle_count:
        retire(pool, take_idle(pool))


cdef size_t pool_in_use(const Pool* pool) noexcept nogil:
    return pool.allocated - pool.idle_count * pool.buffer_size


cdef int64_t age(const PoolBuffer* buffer) noexcept nogil:
    return steady() - buffer.returned_at


cdef PoolBuffer* take_idle(Pool* pool) noexcept nogil:
    pool.idle_count -= 1
    return list_pop(&pool.idle)


cdef void retire(Pool* pool, PoolBuffer* buffer) noexcept nogil:
    madvise(buffer.data, buffer.size + SLACK, MADV_DONTNEED)
    pool.allocated -= buffer.size + SLACK
    list_push(&pool.retired, buffer)
    pool.retired_count += 1
    while pool.retired_count > MOST_RETIRED or (
        pool.retired_count and age(pool.retired.first) > MAPPED_NS
    ):
        buffer = list_pop(&pool.retired)
        pool.retired_count -= 1
        munmap(buffer.data, buffer.size + SLACK)
        free(buffer)
