"""A bounded pool of recycled buffers, and queues of them. The caller does the locking."""

from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap

from cuda_monitor._native.memory cimport SLACK

# CUPTI returns buffers in bursts, and making them anew costs the launching thread page faults.
cdef size_t MOST_IDLE = 48
cdef size_t PAGE = 4 << 10


cdef void queue_push(Queue* queue, Buffer* buffer) noexcept nogil:
    buffer.next = NULL
    if queue.first:
        queue.last.next = buffer
    else:
        queue.first = buffer
    queue.last = buffer


cdef Buffer* queue_remove(Queue* queue, const uint8_t* data) noexcept nogil:
    """Take out the buffer with this memory. Null if it is not there: it may be another tool's."""
    cdef Buffer* previous = NULL
    cdef Buffer* buffer = queue.first
    while buffer and buffer.data != data:
        previous = buffer
        buffer = buffer.next
    if buffer:
        if previous:
            previous.next = buffer.next
        else:
            queue.first = buffer.next
        if queue.last == buffer:
            queue.last = previous
    return buffer


cdef Buffer* pool_acquire(Pool* pool, size_t limit) noexcept nogil:
    """A buffer whose first bytes are zero, or null if that would take the pool past `limit`."""
    cdef Buffer* buffer = pool.idle
    cdef size_t size = pool.buffer_size
    # Each flush strands a nearly empty buffer behind unfinished work. Make those go further.
    if pool.allocated >= limit // 8:
        size = max(size // 16 // PAGE * PAGE, PAGE)
    if buffer:
        pool.idle = buffer.next
        pool.idle_count -= 1
        memset(buffer.data, 0, 8)
    elif pool.allocated + size <= limit:
        buffer = allocate(size)
        pool.allocated += size if buffer else 0
    if buffer:
        buffer.serial = pool.next_serial
        buffer.filled = 0
        buffer.is_call_log = False
        pool.next_serial += 1
    return buffer


cdef Buffer* allocate(size_t size) noexcept nogil:
    # Mapped, so that the memory of a burst goes back to the system.
    cdef Buffer* buffer = <Buffer*>calloc(1, sizeof(Buffer))
    cdef void* data = MAP_FAILED
    if buffer:
        data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if data == MAP_FAILED:
        free(buffer)
        return NULL
    buffer.data = <uint8_t*>data
    buffer.size = size - SLACK
    return buffer


cdef void pool_release(Pool* pool, Buffer* buffer) noexcept nogil:
    free(buffer.layout)
    buffer.layout = NULL
    buffer.layout_words = 0
    buffer.next = pool.idle
    pool.idle = buffer
    pool.idle_count += 1
    pool_trim(pool, MOST_IDLE if buffer.size + SLACK == pool.buffer_size else pool.idle_count - 1)


cdef void pool_trim(Pool* pool, size_t keep) noexcept nogil:
    """Free idle buffers, the latest first, until `keep` are left."""
    cdef Buffer* buffer
    while pool.idle_count > keep:
        buffer = pool.idle
        pool.idle = buffer.next
        pool.idle_count -= 1
        pool.allocated -= buffer.size + SLACK
        munmap(buffer.data, buffer.size + SLACK)
        free(buffer)
