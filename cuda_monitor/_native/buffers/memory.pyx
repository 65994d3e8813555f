"""A monitor's memory bound, and the growing blocks that become its arrays."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy
from posix.mman cimport (
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    PROT_READ,
    PROT_WRITE,
    mmap,
    munmap,
)

from cuda_monitor._native.system cimport atomic_add, atomic_get, prefault, prefer_huge_pages

cdef extern from "<sys/mman.h>" nogil:
    enum: MREMAP_MAYMOVE
    void* mremap(void* mapping, size_t size, size_t new_size, int flags)

cdef size_t LARGEST_STEP = 256 << 10
cdef size_t HUGE_BLOCK = 48 << 20
cdef size_t MAPPED_BLOCK = 1 << 20


@cython.final
cdef class Budget:
    """Bytes shared by retained rows and the buffer pool.

    The pool may take up to half. Rows may take the rest, but always leave the pool an eighth.
    """

    def __init__(self, size_t limit):
        self.limit = limit

    @property
    def used(self):
        """Bytes in retained rows and in the pool."""
        return atomic_get(&self.rows) + min(atomic_get(&self.pool), self.limit // 2)

    cdef bint reserve(self, size_t size) noexcept nogil:
        # Another thread may reserve meanwhile, or the pool may grow, so look again afterwards.
        if atomic_get(&self.rows) + size > self.row_allowance():
            return False
        cdef size_t rows = atomic_add(&self.rows, size)
        if rows <= self.row_allowance():
            return True
        self.release(size)
        return False

    cdef size_t row_allowance(self) noexcept nogil:
        return self.limit - max(min(atomic_get(&self.pool), self.limit // 2), self.limit // 8)

    cdef void release(self, size_t size) noexcept nogil:
        atomic_add(&self.rows, -size)

    cdef size_t pool_allowance(self) noexcept nogil:
        """Leaves room for the step that the rows may be taking right now."""
        cdef size_t rows = min(atomic_get(&self.rows) + self.limit // 64, self.limit)
        return max(min(self.limit // 2, self.limit - rows), self.limit // 8)


cdef bint block_extend(Block* block, Budget budget, size_t size) noexcept nogil:
    """Make room for `size` more bytes, if the budget and the machine allow."""
    cdef size_t step
    if block.used + size <= block.reserved:
        return True
    step = max(size, min(block.reserved, LARGEST_STEP, budget.limit // 64))
    if not budget.reserve(step):
        return False
    if block.reserved + step > block.capacity:
        if not grow(block, 2 * (block.reserved + step)):
            budget.release(step)
            return False
        # Huge pages fault in far faster, but round the block up: only where that hardly shows.
        if block.capacity >= HUGE_BLOCK:
            prefer_huge_pages(block.data, block.capacity + SLACK)
    if step == LARGEST_STEP:
        prefault(block.data + block.reserved, step)
    block.reserved += step
    return True


cdef bint grow(Block* block, size_t capacity) noexcept nogil:
    """Large blocks are mapped: they grow without a copy, and go back to the system when freed."""
    cdef void* data
    if capacity < MAPPED_BLOCK:
        data = realloc(block.data, capacity + SLACK)
    elif block.capacity >= MAPPED_BLOCK:
        data = mremap(block.data, block.capacity + SLACK, capacity + SLACK, MREMAP_MAYMOVE)
    else:
        data = mmap(
            NULL, capacity + SLACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
        )
        if data != MAP_FAILED and block.data:
            memcpy(data, block.data, block.used)
            free(block.data)
    if data == NULL or data == MAP_FAILED:
        return False
    block.data = <uint8_t*>data
    block.capacity = capacity
    return True


cdef void block_free(Block* block) noexcept nogil:
    if block.capacity >= MAPPED_BLOCK:
        munmap(block.data, block.capacity + SLACK)
    else:
        free(block.data)


@cython.final
cdef class _Memory:
    """Owns a block for as long as an array views it."""

    cdef Block block

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef void* data = self.block.data if self.block.data else <void*>&self.block
        PyBuffer_FillInfo(view, self, data, self.block.used, False, flags)

    def __dealloc__(self):
        block_free(&self.block)


cdef object block_take(Block* block, Budget budget):
    """Hand the bytes to Python without copying them, and leave the block empty."""
    cdef _Memory memory = _Memory()
    if 0 < block.used and block.capacity < MAPPED_BLOCK:
        grow(block, block.used)
    memory.block = block[0]
    budget.release(block.reserved)
    block[0] = Block(NULL, 0, 0, 0)
    return memoryview(memory)
