"""The remedy for `Quirk.NESTED_CALL_CRASH`: tells when our callback may call the driver itself.

It may do so at the exit of a call, if no callback has been turned off since that call's entry.
Whoever turns one off does it within `suspended`.
"""

from libc.stdint cimport int64_t
from posix.unistd cimport usleep

from cuda_monitor._native.host.thread_state cimport ThreadState, this_thread
from cuda_monitor._native.system cimport atomic_add, atomic_get, pthread_atfork, steady

from contextlib import contextmanager

cdef unsigned POLL_US = 200
cdef size_t era = 1  # Goes up when a suspension begins, and when it ends.
cdef size_t suspensions, threads_inside


cdef void note_entry() noexcept nogil:
    """Call at the entry of a driver call."""
    this_thread().own_calls_era = atomic_get(&era)


cdef bint begin_own_calls() noexcept nogil:
    """Call at its exit, and `end_own_calls` after it. Says whether the driver may be called."""
    atomic_add(&threads_inside, 1)
    this_thread().is_in_own_call = True
    return may_go_on()


cdef bint may_go_on() noexcept nogil:
    """Ask again after a driver call that may have outlasted the patience of a suspension."""
    return not atomic_get(&suspensions) and this_thread().own_calls_era == atomic_get(&era)


cdef void end_own_calls() noexcept nogil:
    cdef ThreadState* thread = this_thread()
    thread.is_in_own_call, thread.own_calls_era = False, 0
    atomic_add(&threads_inside, <size_t>-1)


@contextmanager
def suspended(double patience=0.5):
    """Start no such calls during the block. Gives False if some are still under way.

    Only the outermost of these waits for them, for `patience` seconds at most.
    """
    cdef int64_t deadline = steady() + <int64_t>(patience * 1e9)
    cdef bint is_outermost = atomic_add(&suspensions, 1) == 1
    try:
        atomic_add(&era, 1)
        with nogil:
            while is_outermost and atomic_get(&threads_inside) and steady() < deadline:
                usleep(POLL_US)
        yield steady() < deadline or not atomic_get(&threads_inside)
    finally:
        atomic_add(&era, 1)
        atomic_add(&suspensions, <size_t>-1)


cdef void forget_threads() noexcept nogil:
    global threads_inside
    threads_inside = 0


pthread_atfork(NULL, NULL, forget_threads)
