cdef bint holds_gil() noexcept nogil
cdef bint has_cut_wait_short(void* context) noexcept nogil
cdef void keep_gil_moving() noexcept nogil
cdef void stop_borrowing() noexcept nogil
