cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from cuda_monitor._native.buffers.memory cimport Block, Budget
from cuda_monitor._native.decode.plan cimport MAX_KINDS, WantedColumn, Plan, PlanStep
from cuda_monitor._native.decode.hot_loop cimport CACHE_SIZE, Cached, TimeOrder
from cuda_monitor._native.decode.strings cimport StringTable
from cuda_monitor._native.system cimport pthread_mutex_t

cdef enum Channel:
    ACTIVITY  # Buffers that CUPTI filled.
    CALL_LOG  # Buffers that our subscriber callback filled. It numbers its kinds by itself.


cdef struct RowBlock:
    Block block
    size_t row_size
    bint timed  # Its rows begin with `start` and `end`.
    TimeOrder order


cdef struct WantedKind:
    bint known
    RowBlock* table
    bint is_muted
    WantedColumn* columns
    size_t column_count
    int filter  # The field that holds an API call's number, or -1.
    const char** call_names  # Null for a call to leave out.
    size_t call_count
    bint other_calls  # Whether to keep calls past the end of `call_names`.


cdef struct LayoutPlans:
    uint32_t* layout
    size_t words
    Plan plans[MAX_KINDS]


@cython.final
cdef class Decoder:
    cdef readonly Budget budget
    cdef readonly bint follows_pointers
    cdef pthread_mutex_t lock
    cdef int pid
    cdef RowBlock tables[MAX_KINDS]
    cdef size_t table_count
    cdef WantedKind wanted[2][MAX_KINDS]
    cdef LayoutPlans compiled[2]
    cdef StringTable strings
    cdef Cached cache[CACHE_SIZE]
    cdef size_t dropped  # Written under the lock, but read without it too.
    cdef size_t unknown
    cdef void (*before_take)(int64_t now) noexcept nogil  # If set, it is called with the lock.
    cdef list keep_alive
    cdef const uint64_t* replay_pointers
    cdef size_t replay_count

    cdef void decode(
        self, Channel channel, const uint8_t* data, size_t size, const uint32_t* layout,
        size_t words
    ) noexcept nogil
    cdef bint prepare(self, Channel channel, const uint32_t* layout, size_t words) noexcept nogil
    cdef const uint8_t* copy_plainly(
        self, Channel channel, const uint8_t* record, const uint8_t* end
    ) noexcept nogil
    cdef const uint8_t* copy_same_kind(
        self, const Plan* plan, RowBlock* table, const uint8_t* record, const uint8_t* end
    ) noexcept nogil
    cdef void decode_record(
        self, const Plan* plan, const WantedKind* wanted, const uint8_t* record
    ) noexcept nogil
    cdef bint run_step(
        self, const PlanStep* step, const WantedKind* wanted, const uint8_t* record, uint8_t* row
    ) noexcept nogil
    cdef const uint8_t* follow(self, uint64_t pointer, size_t size) noexcept nogil
