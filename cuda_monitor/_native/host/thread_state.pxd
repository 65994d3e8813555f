from libc.stdint cimport uint32_t


cdef struct ThreadState:
    uint32_t id  # The system's id of the thread.
    # For the call log.
    uint32_t runtime_call  # The correlation id of the last runtime call that was entered.
    bint is_in_runtime
    # For the driver calls that our callback makes.
    bint is_in_own_call  # The driver calls that it makes now are ours, not the program's.
    size_t own_calls_era
    # For the driver barrier.
    size_t call_depth
    size_t barrier_era
    bint is_holding_others


cdef ThreadState* this_thread() noexcept nogil
cdef uint32_t id_before_fork() noexcept nogil
