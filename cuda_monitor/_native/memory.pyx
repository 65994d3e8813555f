"""A monitor's memory bound, and the growing blocks that become its arrays."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdlib cimport free, realloc

from cuda_monitor._native.system cimport atomic_add, atomic_get, prefault, prefer_huge_pages

cdef size_t LARGEST_STEP = 256 << 10
cdef size_t HUGE_BLOCK = 8 << 20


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
    cdef size_t step, capacity
    cdef uint8_t* data
    if block.used + size <= block.reserved:
        return True
    step = max(size, min(block.reserved, LARGEST_STEP, budget.limit // 64))
    if not budget.reserve(step):
        return False
    if block.reserved + step > block.capacity:
        # Large blocks are remapped rather than copied.
        capacity = 2 * (block.reserved + step)
        data = <uint8_t*>realloc(block.data, capacity + SLACK)
        if data == NULL:
            budget.release(step)
            return False
        block.data = data
        block.capacity = capacity
        # Huge pages fault in far faster, but round the block up: only where the bound is roomy.
        if capacity >= HUGE_BLOCK and budget.limit >= 32 * HUGE_BLOCK:
            prefer_huge_pages(data)
    if step == LARGEST_STEP:
        prefault(block.data + block.reserved, step)
    block.reserved += step
    return True


@cython.final
cdef class _Memory:
    """Owns a block's bytes for as long as an array views them."""

    cdef uint8_t* data
    cdef size_t size

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        free(self.data)


cdef object block_take(Block* block, Budget budget):
    """Hand the bytes to Python without copying them, and leave the block empty."""
    cdef _Memory memory = _Memory()
    memory.size = block.used
    memory.data = <uint8_t*>realloc(block.data, block.used + 1)
    if memory.data == NULL:
        memory.data = block.data
    budget.release(block.reserved)
    block[0] = Block(NULL, 0, 0, 0)
    return memoryview(memory)
