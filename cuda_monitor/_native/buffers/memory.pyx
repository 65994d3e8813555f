"""A monitor's memory bound, and the growing blocks that become its arrays.

Where the budget allows it, a block that would take too much of the bound moves its bytes to the
end of a nameless file instead of growing.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport EINTR, errno
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, strdup
from posix.fcntl cimport O_CLOEXEC
from posix.mman cimport (
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    PROT_READ,
    PROT_WRITE,
    mmap,
    munmap,
)
from posix.unistd cimport close, pwrite, unlink

from cuda_monitor._disk_room cimport may_write
from cuda_monitor._native.system cimport (
    atomic_add,
    atomic_get,
    atomic_set,
    prefault,
    prefer_huge_pages,
    steady,
)

import os

from cuda_monitor._disk_room import read_chosen_reserve

cdef extern from "<sys/mman.h>" nogil:
    enum: MREMAP_MAYMOVE
    void* mremap(void* mapping, size_t size, size_t new_size, int flags)

cdef extern from "<stdlib.h>" nogil:
    int mkostemp(char* template, int flags)

cdef size_t LARGEST_SPILL = 8 << 20
cdef size_t SPILL_RETRY_NS = 200_000_000
cdef size_t LARGEST_STEP = 256 << 10
cdef size_t HUGE_PAGE = 2 << 20
cdef size_t MAPPED_BLOCK = 1 << 20


@cython.final
cdef class Budget:
    """Bytes shared by retained rows and the buffer pool.

    The pool may take up to half. Rows may take the rest, but always leave the pool an eighth.
    """

    def __init__(self, size_t limit, spill_folder=None):
        self.limit = limit
        if spill_folder is not None:
            self.spill_template = os.fsencode(os.path.join(spill_folder, "cuda-monitor-XXXXXX"))
            self.spill_name = self.spill_template
            read_chosen_reserve()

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
    if block.may_spill and is_worth_spilling(block, budget):
        spill(block, budget)
    step = max(size, min(block.reserved, LARGEST_STEP, budget.limit // 64))
    if not budget.reserve(step):
        return False
    if block.reserved + step > block.capacity:
        # Huge pages fault in far faster, but round a block up: only where that hardly shows.
        if not resize(block, 2 * (block.reserved + step), budget.limit >= 128 * HUGE_PAGE):
            budget.release(step)
            return False
    if step == LARGEST_STEP:
        prefault(block.data + block.reserved, step)
    block.reserved += step
    return True


cdef bint is_worth_spilling(const Block* block, Budget budget) noexcept nogil:
    if not budget.spill_name or block.used < min(budget.limit // 32, LARGEST_SPILL):
        return False
    if not block.spilled and atomic_get(&budget.rows) <= budget.row_allowance() // 2:
        return False
    return <size_t>steady() >= atomic_get(&budget.next_spill)


cdef void spill(Block* block, Budget budget) noexcept nogil:
    """Move the block's bytes to its file, if the disk has room to spare."""
    cdef int file = block.file if block.spilled else nameless_file(budget.spill_name)
    cdef bint has_room = file >= 0 and may_write(file, block.used)
    cdef size_t written = 0
    cdef ssize_t count
    while has_room and written < block.used:
        count = pwrite(file, block.data + written, block.used - written, block.spilled + written)
        if count > 0:
            written += count
        elif count == 0 or errno != EINTR:
            break
    if written < block.used:
        atomic_set(&budget.next_spill, steady() + SPILL_RETRY_NS)
        if file >= 0 and not block.spilled:
            close(file)
        return
    budget.release(block.reserved)
    free_memory(block)
    block[0] = Block(NULL, 0, 0, 0, True, block.spilled + written, file)


cdef int nameless_file(const char* template) noexcept nogil:
    """A private file that is gone once it is closed, however the process ends. -1 on failure."""
    cdef char* name = strdup(template)
    cdef int file = mkostemp(name, O_CLOEXEC) if name else -1
    if file >= 0:
        unlink(name)
    free(name)
    return file


cdef bint resize(Block* block, size_t capacity, bint in_huge_pages) noexcept nogil:
    """Large blocks are mapped: they grow without a copy, and go back to the system when freed."""
    cdef void* data
    if in_huge_pages and capacity >= MAPPED_BLOCK:  # Linux aligns a mapping of whole huge pages.
        capacity += -(capacity + SLACK) % HUGE_PAGE
    if capacity < MAPPED_BLOCK:
        data = realloc(block.data, capacity + SLACK)
    elif block.capacity >= MAPPED_BLOCK:
        data = mremap(block.data, block.capacity + SLACK, capacity + SLACK, MREMAP_MAYMOVE)
    else:
        data = mmap(
            NULL, capacity + SLACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
        )
        if data != MAP_FAILED and in_huge_pages:
            prefer_huge_pages(<uint8_t*>data, capacity + SLACK)
        if data != MAP_FAILED and block.data:
            memcpy(data, block.data, block.used)
            free(block.data)
    if data == NULL or data == MAP_FAILED:
        return False
    block.data = <uint8_t*>data
    block.capacity = capacity
    return True


cdef void block_free(Block* block) noexcept nogil:
    free_memory(block)
    if block.spilled:
        close(block.file)


cdef void free_memory(Block* block) noexcept nogil:
    if block.capacity >= MAPPED_BLOCK:
        munmap(block.data, block.capacity + SLACK)
    else:
        free(block.data)


@cython.final
cdef class BlockOwner:
    """Owns a block for as long as an array views it."""

    cdef Block block

    @property
    def spill_file(self):
        """(descriptor, size) of the file with the bytes that come before these, or None."""
        return (self.block.file, self.block.spilled) if self.block.spilled else None

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef void* data = self.block.data if self.block.data else <void*>&self.block
        PyBuffer_FillInfo(view, self, data, self.block.used, False, flags)

    def __dealloc__(self):
        block_free(&self.block)


cdef object block_take(Block* block, Budget budget):
    """Hand the bytes to Python without copying them, and leave the block empty."""
    cdef BlockOwner memory = BlockOwner()
    if block.used:  # What lies past the rows goes back to the system.
        resize(block, max(block.used, MAPPED_BLOCK * (block.capacity >= MAPPED_BLOCK)), False)
    memory.block = block[0]
    budget.release(block.reserved)
    block[0] = Block(NULL, 0, 0, 0, block.may_spill, 0, 0)
    return memoryview(memory)
