cdef void note_entry() noexcept nogil
cdef bint begin_own_calls() noexcept nogil
cdef bint may_go_on() noexcept nogil
cdef void end_own_calls() noexcept nogil
