cimport cython
from libc.stdint cimport uint8_t

cdef enum:
    # The decoder moves 16 bytes at a time, so it may touch this much past a record or a row.
    SLACK = 16


@cython.final
cdef class Budget:
    cdef readonly size_t limit
    cdef size_t rows
    cdef size_t pool
    cdef bytes spill_template
    cdef const char* spill_name  # The same, for use without the GIL.
    cdef size_t next_spill  # After a failure, nothing is spilled until then, by the steady clock.

    cdef bint reserve(self, size_t size) noexcept nogil
    cdef size_t row_allowance(self) noexcept nogil
    cdef void release(self, size_t size) noexcept nogil
    cdef size_t pool_allowance(self) noexcept nogil


cdef struct Block:
    uint8_t* data
    size_t used
    size_t reserved  # Charged to the budget.
    size_t capacity  # Allocated. Pages past `reserved` are untouched.
    bint may_spill
    size_t spilled  # So many bytes, which come before `data`, are in `file`.
    int file


cdef bint block_extend(Block* block, Budget budget, size_t size) noexcept nogil
cdef void block_free(Block* block) noexcept nogil
cdef object block_take(Block* block, Budget budget)
