"""Counts signals natively.

A Python handler runs only on the main thread, between bytecodes: never while that thread waits for
a GPU that hangs, which is when a dump is wanted most.
"""

from libc.signal cimport SIG_DFL, SIG_IGN, sig_atomic_t
from posix.signal cimport (
    SA_ONSTACK, SA_RESTART, SA_SIGINFO, sigaction, sigaction_t, sigemptyset, siginfo_t
)

cdef extern from "<signal.h>":
    enum: NSIG

ctypedef void (*PlainHandler)(int) noexcept nogil
ctypedef void (*InfoHandler)(int, siginfo_t*, void*) noexcept nogil

cdef struct Slot:
    sigaction_t previous
    volatile sig_atomic_t received
    volatile sig_atomic_t chaining
    int listeners

cdef Slot slots[NSIG]


cdef bint is_function(sigaction_t* action) noexcept nogil:
    return action.sa_handler != SIG_DFL and action.sa_handler != SIG_IGN


cdef void on_signal(int number, siginfo_t* info, void* context) noexcept nogil:
    cdef Slot* slot = &slots[number]
    if slot.chaining:  # The previous handler chains back to an earlier copy of this one.
        return
    slot.received = <sig_atomic_t>(<unsigned int>slot.received + 1)
    if is_function(&slot.previous):
        slot.chaining = 1
        if slot.previous.sa_flags & SA_SIGINFO:
            (<InfoHandler><void*>slot.previous.sa_sigaction)(number, info, context)
        else:
            (<PlainHandler><void*>slot.previous.sa_handler)(number)
        slot.chaining = 0


cdef bint is_ours(int number, sigaction_t* current) except -1:
    """Whether the signal's handler, which is put in `current`, is `on_signal`."""
    if not 0 < number < NSIG or sigaction(number, NULL, current):
        raise ValueError(f"{number} is not a signal")
    return <void*>current.sa_sigaction == <void*>on_signal


cdef class Listener:
    """Notices a signal, and passes it on to the handler that was there. Usable from any thread."""

    cdef int number
    cdef sig_atomic_t seen

    def __init__(self, int number):
        cdef sigaction_t action
        cdef bint installed = is_ours(number, &action)
        self.seen = slots[number].received
        if not installed:
            slots[number].previous = action
            # A handler that was there keeps its say on whether system calls are interrupted.
            action.sa_flags = action.sa_flags & SA_RESTART if is_function(&action) else SA_RESTART
            action.sa_flags |= SA_SIGINFO | SA_ONSTACK
            action.sa_sigaction = on_signal
            sigemptyset(&action.sa_mask)
            if sigaction(number, &action, NULL):
                raise ValueError(f"signal {number} cannot be handled")
        slots[number].listeners += 1
        self.number = number

    def arrived(self):
        """Whether the signal came since the last call."""
        cdef sig_atomic_t before = self.seen
        if self.number:
            self.seen = slots[self.number].received
        return self.seen != before

    def close(self):
        """Put the previous handler back, unless the program has since set another."""
        cdef sigaction_t current
        cdef int number = self.number
        if not number:
            return
        self.number = 0
        slots[number].listeners -= 1
        if not slots[number].listeners and is_ours(number, &current):
            sigaction(number, &slots[number].previous, NULL)
