"""Borrows the GIL from a native call that keeps it, so that a process which is ending can save.

A signal stops the holder where it is. If that is a safe place, the handler gives up the GIL for a
while, as the call itself could have. That is only for a process whose results no longer matter.
"""

from libc cimport errno
from libc.signal cimport SIGURG
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset, strstr
from posix.signal cimport SA_RESTART, SA_SIGINFO, sigaction, sigaction_t, siginfo_t
from posix.unistd cimport sleep, usleep

from cuda_monitor._native.host.import_table cimport PF_X, PT_LOAD, dl_iterate_phdr, dl_phdr_info
from cuda_monitor._native.system cimport atomic_get, atomic_set, pthread_t, start_thread, steady

cdef extern from "Python.h" nogil:
    """
    #include <ucontext.h>
    #ifdef __x86_64__
    #define cm_instruction(context) ((ucontext_t *)(context))->uc_mcontext.gregs[REG_RIP]
    #define cm_result(context) ((ucontext_t *)(context))->uc_mcontext.gregs[REG_RAX]
    #else
    #define cm_instruction(context) ((ucontext_t *)(context))->uc_mcontext.pc
    #define cm_result(context) ((ucontext_t *)(context))->uc_mcontext.regs[0]
    #endif
    #if PY_VERSION_HEX >= 0x030C0000
    #define cm_is_running(thread) (thread)->_status.active
    #else
    #define cm_is_running(thread) ((thread) == _PyThreadState_UncheckedGet())
    #endif
    #define cm_signal(thread, number) pthread_kill((pthread_t)(thread)->thread_id, number)
    """
    ctypedef struct PyThreadState
    ctypedef struct PyInterpreterState
    ctypedef int PyGILState_STATE
    PyInterpreterState* PyInterpreterState_Main()
    PyThreadState* PyInterpreterState_ThreadHead(PyInterpreterState*)
    PyThreadState* PyThreadState_Next(PyThreadState*)
    PyThreadState* PyGILState_GetThisThreadState()
    PyThreadState* _PyThreadState_UncheckedGet()
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState*)
    PyGILState_STATE PyGILState_Ensure()
    void PyGILState_Release(PyGILState_STATE)
    int PyGC_Disable()
    int Py_IsInitialized()
    uintptr_t instruction "cm_instruction" (void* context)
    int64_t system_call_result "cm_result" (void* context)
    bint is_running "cm_is_running" (PyThreadState*)
    int send_signal "cm_signal" (PyThreadState*, int)


cdef enum Safety:
    SAFE
    # The system's libraries, which also work for the interpreter and for us. A thread there is
    # waiting if the signal ends a system call, or finds it twice at one instruction.
    SAFE_IF_WAITING
    # The interpreter may be in the middle of a change, and the others hold locks that saving needs.
    UNSAFE


cdef struct CodeRange:
    uintptr_t start
    size_t size
    Safety safety


cdef enum:
    MOST_RANGES = 256
    PROBE_US = 10_000
    # A call whose wait was cut short goes on only if the exit seems to be waiting for it.
    SECONDS_TO_EXIT = 5


cdef int64_t STUCK_NS = 300_000_000
# The holder then goes on for a moment, in case it has a lock that saving waits for.
cdef int64_t LOAN_NS = 1_500_000_000
cdef CodeRange ranges[MOST_RANGES]
cdef size_t range_count, last_had_at, is_over
cdef uintptr_t last_instruction


cdef bint holds_gil() noexcept nogil:
    """`PyGILState_Check` always says so once a subinterpreter has been made."""
    cdef PyThreadState* own = PyGILState_GetThisThreadState()
    return own != NULL and own == _PyThreadState_UncheckedGet()


cdef void keep_gil_moving() noexcept nogil:
    """Borrow the GIL from any thread that keeps it, until `stop_borrowing` is called."""
    cdef pthread_t thread
    cdef PyThreadState* holder
    atomic_set(&last_had_at, steady())
    if start_thread(&thread, take_gil_often, NULL):
        return
    while Py_IsInitialized() and not atomic_get(&is_over):
        # No thread can be taken off the list meanwhile, since that needs the GIL.
        if steady() - <int64_t>atomic_get(&last_had_at) > STUCK_NS:
            if not range_count:
                prepare()
            holder = PyInterpreterState_ThreadHead(PyInterpreterState_Main())
            while holder and not is_running(holder):
                holder = PyThreadState_Next(holder)
            if holder:
                send_signal(holder, SIGURG)
        usleep(PROBE_US)


cdef void stop_borrowing() noexcept nogil:
    atomic_set(&is_over, True)


cdef void* take_gil_often(void* unused) noexcept nogil:
    while Py_IsInitialized() and not atomic_get(&is_over):
        PyGILState_Release(PyGILState_Ensure())
        atomic_set(&last_had_at, steady())
        usleep(PROBE_US)
    return NULL


cdef void prepare() noexcept nogil:
    cdef sigaction_t action
    dl_iterate_phdr(note_ranges, NULL)
    memset(&action, 0, sizeof(action))
    action.sa_sigaction = lend_if_safe
    action.sa_flags = SA_SIGINFO | SA_RESTART
    sigaction(SIGURG, &action, NULL)


cdef int note_ranges(dl_phdr_info* library, size_t size, void* unused) noexcept nogil:
    global range_count
    cdef CodeRange code
    cdef size_t i
    for i in range(library.dlpi_phnum):
        if library.dlpi_phdr[i].p_type == PT_LOAD and library.dlpi_phdr[i].p_flags & PF_X:
            code.start = library.dlpi_addr + library.dlpi_phdr[i].p_vaddr
            code.size, code.safety = library.dlpi_phdr[i].p_memsz, safety_of(library.dlpi_name)
            if code.safety != SAFE and range_count < MOST_RANGES:
                ranges[range_count] = code
                range_count += 1
    return 0


cdef Safety safety_of(const char* path) noexcept nogil:
    """The program itself has an empty path, and may be the interpreter."""
    if not path[0] or strstr(path, "/libpython") or strstr(path, "/ld-"):
        return UNSAFE
    if strstr(path, "/cuda_monitor/_native/") or strstr(path, "/libcupti"):
        return UNSAFE
    if strstr(path, "/libc.") or strstr(path, "/libpthread.") or strstr(path, "linux-vdso"):
        return SAFE_IF_WAITING
    if strstr(path, "/libstdc++") or strstr(path, "/libgcc_s") or strstr(path, "malloc"):
        return SAFE_IF_WAITING
    return SAFE


cdef bint is_safe(uintptr_t address, bint was_woken) noexcept nogil:
    global last_instruction
    cdef bint is_waiting = was_woken or address == last_instruction
    cdef size_t i
    last_instruction = address
    for i in range(range_count):
        if address - ranges[i].start < ranges[i].size:
            return is_waiting and ranges[i].safety == SAFE_IF_WAITING
    return True


cdef bint has_cut_wait_short(void* context) noexcept nogil:
    """Whether the signal of this context made a system call fail. That may be unexpected."""
    return system_call_result(context) == -errno.EINTR


cdef void lend_if_safe(int number, siginfo_t* info, void* context) noexcept nogil:
    cdef int saved_errno = errno.errno
    cdef int64_t end = steady() + LOAN_NS
    cdef bint was_woken = has_cut_wait_short(context)
    cdef PyThreadState* own
    if holds_gil() and is_safe(instruction(context), was_woken):
        PyGC_Disable()  # A collection would visit objects that the call has yet to fill in.
        own = PyEval_SaveThread()
        while not atomic_get(&is_over) and (was_woken or steady() < end):
            usleep(PROBE_US)
        if was_woken:
            sleep(SECONDS_TO_EXIT)
        PyEval_RestoreThread(own)
    errno.errno = saved_errno
