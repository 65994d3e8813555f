"""Waits until no other thread can still be in a short stretch of code that it was in.

No fixed wait will do: a thread that loses its core stays where it is for any length of time.
"""

from libc.stdio cimport snprintf
from libc.stdlib cimport atoi, free, realloc
from libc.string cimport strrchr
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.unistd cimport close, read, usleep

from cuda_monitor._native.host.thread_state cimport this_thread
from cuda_monitor._native.system cimport read_clock, steady

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR
    struct dirent:
        char* d_name
    DIR* opendir(const char*)
    dirent* readdir(DIR*)
    int closedir(DIR*)


cdef struct Runner:
    int thread
    int64_t cpu_time


cdef int64_t PROGRESS_NS = 300_000
cdef unsigned POLL_US = 200
cdef unsigned BLIND_WAIT_US = 100_000


def wait(double patience):
    """Wait until each other thread has slept or run for a while, for `patience` seconds at most."""
    with nogil:
        quiesce(<int64_t>(patience * 1e9))


cdef void quiesce(int64_t patience_ns) noexcept nogil:
    cdef int64_t deadline = steady() + patience_ns
    cdef int caller = this_thread().id
    # A thread that slept may have been waiting for a lock that a runnable one held: look twice.
    if wait_for_runners(caller, deadline):
        wait_for_runners(caller, deadline)


cdef bint wait_for_runners(int caller, int64_t deadline) noexcept nogil:
    """Wait for the threads that are runnable now. False if there are none."""
    cdef Runner* runners = NULL
    cdef size_t count = 0, i
    cdef int64_t now
    if not find_runners(caller, &runners, &count):
        usleep(BLIND_WAIT_US)
    for i in range(count):
        now = cpu_time_if_runnable(runners[i].thread)
        while now >= 0 and now - runners[i].cpu_time < PROGRESS_NS and steady() < deadline:
            usleep(POLL_US)
            now = cpu_time_if_runnable(runners[i].thread)
    free(runners)
    return count


cdef bint find_runners(int caller, Runner** runners, size_t* count) noexcept nogil:
    """List the other runnable threads. False if the list may be incomplete."""
    cdef DIR* tasks = opendir("/proc/self/task")
    if tasks == NULL:
        return False
    cdef dirent* task = readdir(tasks)
    cdef Runner runner
    cdef Runner* grown
    while task:
        runner.thread = atoi(task.d_name)
        runner.cpu_time = -1 if runner.thread == caller else cpu_time_if_runnable(runner.thread)
        if runner.cpu_time >= 0:
            grown = <Runner*>realloc(runners[0], (count[0] + 1) * sizeof(Runner))
            if grown == NULL:
                break
            grown[count[0]] = runner
            runners[0] = grown
            count[0] += 1
        task = readdir(tasks)
    closedir(tasks)
    return task == NULL


cdef int64_t cpu_time_if_runnable(int thread) noexcept nogil:
    """-1 unless the thread is on a core, or waiting for one or for a page."""
    cdef char text[64]
    snprintf(text, sizeof(text), "/proc/self/task/%d/stat", thread)
    cdef int file = open(text, O_RDONLY | O_CLOEXEC)
    if file < 0:
        return -1
    cdef ssize_t size = read(file, text, sizeof(text) - 1)
    close(file)
    text[max(size, 0)] = 0
    cdef const char* end_of_name = strrchr(text, c")")
    if end_of_name == NULL or end_of_name[1] == 0 or end_of_name[2] not in b"RD":
        return -1
    return read_clock(<int>(~<unsigned>thread << 3 | 6))  # Linux's id of a thread's clock.
