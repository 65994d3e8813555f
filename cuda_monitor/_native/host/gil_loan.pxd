cdef bint holds_gil() noexcept nogil
cdef void keep_gil_moving() noexcept nogil
cdef void stop_borrowing() noexcept nogil
