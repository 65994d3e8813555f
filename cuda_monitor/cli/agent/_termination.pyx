"""Puts off a signal or a C call that would end the process, until its records have been saved.

The handler is native for two reasons. A Python handler never runs while the main thread is in a
long native call. And the program would find it with `signal.getsignal`, and might call it from a
handler of its own that means to go on.
"""

from libc cimport errno
from libc.signal cimport SIG_DFL, SIG_IGN, raise_, sig_atomic_t
from libc.stdint cimport int64_t
from posix.signal cimport (
    SA_ONSTACK,
    SA_RESTART,
    SA_SIGINFO,
    SIG_UNBLOCK,
    sigaction,
    sigaction_t,
    sigaddset,
    sigemptyset,
    siginfo_t,
    sigprocmask,
    sigset_t,
)
from posix.time cimport nanosleep, timespec
from posix.types cimport pid_t
from posix.unistd cimport _exit, getpid, usleep

from cuda_monitor._native.host.gil_loan cimport (
    has_cut_wait_short,
    holds_gil,
    keep_gil_moving,
    stop_borrowing,
)
from cuda_monitor._native.system cimport steady


ctypedef int (*PendingCall)(void*) noexcept

cdef extern from "Python.h" nogil:
    ctypedef struct PyThreadState
    int Py_AddPendingCall(PendingCall, void*)
    int Py_IsInitialized()
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState*)

cdef extern from "<signal.h>":
    enum: NSIG

cdef extern from "<unwind.h>" nogil:
    struct _Unwind_Context
    ctypedef enum _Unwind_Reason_Code:
        _URC_NO_REASON
        _URC_END_OF_STACK
    int _Unwind_Backtrace(_Unwind_Reason_Code (*)(_Unwind_Context*, void*) noexcept nogil, void*)
    size_t _Unwind_GetIPInfo(_Unwind_Context*, int* was_interrupted)

cdef extern from "<sys/syscall.h>" nogil:
    enum: SYS_gettid
    long syscall(long)

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass

    int sem_init(sem_t*, int, unsigned int)
    int sem_post(sem_t*)
    int sem_wait(sem_t*)

# As in `_native/injection/injection.h`.
cdef enum Ending:
    EXIT
    ABRUPT_EXIT
    EXEC
    FAILED_EXEC

cdef enum:
    # Saving needs the GIL. If it cannot be had or borrowed for this long, the journal has to do.
    SECONDS_FOR_THE_GIL = 5
    SECONDS_FOR_THE_GIL_AT_EXEC = 1  # It is not borrowed then, as the program may go on.
    # The program's main thread is paused for this long at most: saving may need one of its locks.
    SECONDS_OF_PAUSE = 5
    SECONDS_OF_PAUSE_AT_EXIT = 12  # Launched work gets longer to finish then.
    SECONDS_IN_ALL = 20

LONGEST_DELAY = SECONDS_IN_ALL

ctypedef void (*Fallback)(bint is_exiting) noexcept nogil
ctypedef void (*SimpleHandler)(int) noexcept nogil
ctypedef void (*DetailedHandler)(int, siginfo_t*, void*) noexcept nogil

cdef sigaction_t[NSIG] replaced  # What the program had set for each signal.
cdef volatile sig_atomic_t[NSIG] arrived
cdef volatile pid_t[NSIG] senders
cdef volatile pid_t guarded_process = 0  # A forked child has the handlers, but not the threads.
cdef volatile sig_atomic_t fatal_signal = 0
cdef volatile pid_t exiting_thread = 0
cdef volatile pid_t replacing_thread = 0  # The one that is about to call `exec`.
cdef volatile sig_atomic_t python_runs = 0, is_save_wanted = 0, is_exec_awaited = 0
cdef sem_t any_arrival, fatal_arrival, any_ending
cdef object may_pause = None
cdef Fallback fallback


cdef void handle(int number, siginfo_t* info, void* context) noexcept nogil:
    global fatal_signal
    cdef int saved_errno = errno.errno
    cdef sigaction_t* theirs = &replaced[number]
    cdef bint is_guarded = guarded_process == getpid()
    # A native handler that was set later may call this one. Then it decides, and this one does not.
    cdef bint is_fatal = theirs.sa_handler == SIG_DFL and is_installed(number)
    if is_guarded:
        senders[number] = info.si_pid if info else 0
        arrived[number] = 1
        if is_fatal and not fatal_signal:
            fatal_signal = number
            sem_post(&fatal_arrival)
            sem_post(&any_ending)
            # This takes a lock of Python's, which the interrupted thread could in theory hold. The
            # line above has already made sure that the process ends even then.
            Py_AddPendingCall(pause_main_thread, NULL)
        sem_post(&any_arrival)
        if is_fatal and holds_gil() and has_cut_wait_short(context):
            sleep_through_signals(SECONDS_OF_PAUSE)  # The GIL is borrowed from here.
    elif is_fatal:
        end_by(number)
    errno.errno = saved_errno
    if theirs.sa_handler == SIG_DFL:
        return
    if theirs.sa_flags & SA_SIGINFO:
        (<DetailedHandler><void*>theirs.sa_sigaction)(number, info, context)
    else:
        (<SimpleHandler><void*>theirs.sa_handler)(number)


cdef void put_off_ending(Ending ending) noexcept nogil:
    """The injected library calls this before an exit or `exec`, and after an `exec` that failed.

    Signal handlers call `_exit` and `exec`, so this only wakes threads and waits.
    """
    cdef pid_t thread = syscall(SYS_gettid)
    cdef bint is_second = exiting_thread != 0 and exiting_thread != thread
    if ending == FAILED_EXEC and replacing_thread != thread:
        return
    if not (guarded_process == getpid() or is_second or ending == FAILED_EXEC):
        return
    if not Py_IsInitialized():
        return
    cdef bint had_gil = holds_gil()
    if had_gil and ending != EXIT and is_in_signal_handler():
        fall_back(False)  # The signal may have interrupted the interpreter.
        return
    cdef PyThreadState* own = PyEval_SaveThread() if had_gil else NULL
    if ending == FAILED_EXEC:
        resume_after_exec()
    elif ending == EXEC and not (is_second or fatal_signal):
        save_before_exec(thread)
    else:
        save_before_exit(thread, is_second)
    if had_gil and ending != ABRUPT_EXIT:
        PyEval_RestoreThread(own)
    if exiting_thread:
        stop_borrowing()


cdef void save_before_exit(pid_t thread, bint is_second) noexcept nogil:
    global exiting_thread
    if not is_second:
        exiting_thread = thread
        sem_post(&any_ending)
    wait_for_save(False)
    if is_second:
        sleep_through_signals(1)  # The first thread's status is the one that counts.


cdef void save_before_exec(pid_t thread) noexcept nogil:
    global replacing_thread, is_save_wanted, python_runs
    replacing_thread, is_save_wanted = thread, 1
    sem_post(&any_arrival)
    if thread != getpid():
        Py_AddPendingCall(pause_main_thread, NULL)
    wait_for_save(True)
    is_save_wanted = 0
    python_runs = python_runs and (fatal_signal or exiting_thread)


cdef void resume_after_exec() noexcept nogil:
    """Give Python a moment to take back that the trace is finished."""
    global replacing_thread
    cdef int64_t began = steady()
    replacing_thread = 0
    while is_exec_awaited and (steady() - began) // 1_000_000_000 < SECONDS_FOR_THE_GIL_AT_EXEC:
        usleep(1000)


cdef void wait_for_save(bint is_for_exec) noexcept nogil:
    cdef int patience = SECONDS_FOR_THE_GIL_AT_EXEC if is_for_exec else SECONDS_FOR_THE_GIL
    cdef int64_t began = steady()
    while guarded_process and (is_save_wanted or not is_for_exec):
        if (steady() - began) // 1_000_000_000 >= (
            SECONDS_IN_ALL if python_runs else patience
        ):
            fall_back(not is_for_exec)
            return
        usleep(1000)


cdef void fall_back(bint is_exiting) noexcept nogil:
    if fallback:
        fallback(is_exiting)


cdef bint is_in_signal_handler() noexcept nogil:
    cdef int is_found = False
    _Unwind_Backtrace(find_interrupted_frame, &is_found)
    return is_found


cdef _Unwind_Reason_Code find_interrupted_frame(
    _Unwind_Context* frame, void* is_found
) noexcept nogil:
    _Unwind_GetIPInfo(frame, <int*>is_found)
    return _URC_END_OF_STACK if (<int*>is_found)[0] else _URC_NO_REASON


cdef bint is_installed(int number) noexcept nogil:
    cdef sigaction_t current
    sigaction(number, NULL, &current)
    return <void*>current.sa_sigaction == <void*>handle


cdef void end_by(int number) noexcept nogil:
    """End the process as the signal would have without a handler."""
    cdef sigaction_t default
    default.sa_handler = SIG_DFL
    default.sa_flags = 0
    sigemptyset(&default.sa_mask)
    sigaction(number, &default, NULL)
    cdef sigset_t only_this
    sigemptyset(&only_this)
    sigaddset(&only_this, number)
    sigprocmask(SIG_UNBLOCK, &only_this, NULL)
    raise_(number)
    _exit(128 + number)


cdef void sleep_through_signals(int seconds) noexcept nogil:
    cdef timespec left
    left.tv_sec = seconds
    left.tv_nsec = 0
    while nanosleep(&left, &left):
        pass


cdef int pause_main_thread(void* unused) noexcept:
    """Keep the program from running on after what should have ended it."""
    global python_runs
    cdef int64_t began = steady()
    cdef int seconds = SECONDS_OF_PAUSE if fatal_signal else SECONDS_OF_PAUSE_AT_EXIT
    if is_ending():
        python_runs = 1
    if may_pause():
        with nogil:
            while (steady() - began) // 1_000_000_000 < seconds and (
                fatal_signal or exiting_thread or replacing_thread
            ):
                usleep(1000)
    return 0


def guard(may_pause_main_thread):
    """Put off endings from now on. Threads must call `wait`, `clear_way` and `enforce_deadline`."""
    global fatal_signal, guarded_process, exiting_thread, replacing_thread, may_pause, python_runs
    may_pause = may_pause_main_thread
    fatal_signal = exiting_thread = replacing_thread = python_runs = 0
    take_arrivals()
    sem_init(&any_arrival, 0, 0)
    sem_init(&fatal_arrival, 0, 0)
    sem_init(&any_ending, 0, 0)
    guarded_process = getpid()


def fall_back_on(size_t address):
    """Have this native function called at an exit or `exec` for which Python cannot save."""
    global fallback
    fallback = <Fallback>address


def release():
    """Put off nothing more, and end the process if a signal has been put off."""
    global guarded_process
    if guarded_process == getpid():
        guarded_process = 0
        if fatal_signal:
            end_by(fatal_signal)


def intercept(int number, bint even_if_handled, size_t stand_in):
    """Stand in for a signal's default action, or in front of its handler. An ignored one stays.

    The handler at the address `stand_in` counts as the default action.
    """
    cdef sigaction_t action
    if sigaction(number, NULL, &action):
        raise ValueError(f"{number} is not a signal")
    if <size_t>action.sa_handler == stand_in:
        action.sa_handler = SIG_DFL
    if action.sa_handler == SIG_IGN or is_installed(number):
        return
    if action.sa_handler != SIG_DFL and not even_if_handled:
        return
    replaced[number] = action
    if action.sa_handler == SIG_DFL:
        action.sa_flags = SA_RESTART | SA_ONSTACK
    action.sa_flags |= SA_SIGINFO
    action.sa_sigaction = handle
    sigaction(number, &action, NULL)


def wait():
    """Wait until a signal has arrived, or C code wants to exit or to `exec`."""
    global python_runs
    with nogil:
        while sem_wait(&any_arrival):
            pass
    if is_ending() or is_save_wanted:
        python_runs = 1


def clear_way():
    """Wait for an ending, and then keep the program's threads from holding up the save."""
    with nogil:
        while sem_wait(&any_ending):
            pass
        if exiting_thread:
            if exiting_thread != getpid():
                Py_AddPendingCall(pause_main_thread, NULL)
            sem_post(&any_arrival)
        keep_gil_moving()


def enforce_deadline():
    """Wait for a fatal signal, and end the process if saving has not done so in time."""
    with nogil:
        while sem_wait(&fatal_arrival):
            pass
        sleep_through_signals(SECONDS_FOR_THE_GIL)
        if python_runs:
            sleep_through_signals(SECONDS_IN_ALL - SECONDS_FOR_THE_GIL)
        end_by(fatal_signal)


def take_arrivals():
    """The signals that have arrived since the last call, each with the process that sent it."""
    cdef int number
    found = {}
    for number in range(1, NSIG):
        if arrived[number]:
            arrived[number] = 0
            found[number] = senders[number]
    return found


def fatal():
    """The signal that has been put off, or 0."""
    return fatal_signal


def is_ending():
    """Whether a signal or an exit has been put off."""
    return bool(fatal_signal or exiting_thread)


def wants_save():
    """Whether an `exec` waits for a save. If it then fails, the program goes on."""
    return bool(is_save_wanted)


def wait_for_failed_exec():
    """Let the `exec` go ahead. This returns only if it fails."""
    global is_save_wanted, is_exec_awaited
    is_exec_awaited, is_save_wanted = 1, 0
    with nogil:
        while replacing_thread and not is_save_wanted:
            usleep(1000)


def end_save():
    """Let the thread that wanted it go on, before its `exec` or after that has failed."""
    global is_save_wanted, is_exec_awaited
    if not is_exec_awaited:
        is_save_wanted = 0
    is_exec_awaited = 0


EXIT_HOOK = <size_t>put_off_ending
