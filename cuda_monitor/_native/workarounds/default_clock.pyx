"""The remedy for `Quirk.WALL_CLOCK_STEPS`: libcupti gets a wall clock that never steps.

This CUPTI puts GPU times on the wall clock first, and then converts them to our clock by readings
of both. Only the second stage notices a step, so from then on the two disagree. Here its calls for
the wall clock are redirected, and so are the waits whose deadlines it works out from them.
"""

from libc.stdint cimport int64_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec
from posix.types cimport clockid_t

from cuda_monitor._native.host.clock cimport unix_time_of_boot
from cuda_monitor._native.host.import_table cimport Redirection, redirect_imports
from cuda_monitor._native.system cimport pthread_cond_t, pthread_mutex_t, read_clock

cdef extern from "<pthread.h>" nogil:
    int CLOCK_BOOTTIME
    int pthread_cond_timedwait(pthread_cond_t*, pthread_mutex_t*, const timespec*)

cdef int64_t SECOND = 1_000_000_000
cdef int64_t boot_time
cdef bint is_redirected


cdef void keep_steady(const char* library) noexcept:
    """Call before the libcupti of this file name is first used. Later calls do nothing."""
    global boot_time, is_redirected
    cdef Redirection[2] redirections = [
        Redirection("pthread_cond_timedwait", <void*>wait_until),
        Redirection("clock_gettime", <void*>get_time),
    ]
    if not is_redirected:
        is_redirected = True
        boot_time = unix_time_of_boot()
        redirect_imports(library, NULL, redirections, 2)


cdef int64_t steady_wall_clock() noexcept nogil:
    return read_clock(CLOCK_BOOTTIME) + boot_time


cdef int get_time(clockid_t clock, timespec* time) noexcept nogil:
    if clock != CLOCK_REALTIME:
        return clock_gettime(clock, time)
    set_time(time, steady_wall_clock())
    return 0


cdef int wait_until(
    pthread_cond_t* condition, pthread_mutex_t* mutex, const timespec* deadline
) noexcept nogil:
    cdef timespec real = deadline[0]
    cdef int64_t now = steady_wall_clock()
    # A deadline on another clock is far smaller, and one that means "never" is far larger.
    if now // SECOND // 2 < real.tv_sec < now // SECOND * 2:
        set_time(&real, real.tv_sec * SECOND + real.tv_nsec - now + read_clock(CLOCK_REALTIME))
    return pthread_cond_timedwait(condition, mutex, &real)


cdef void set_time(timespec* time, int64_t nanoseconds) noexcept nogil:
    time.tv_sec, time.tv_nsec = nanoseconds // SECOND, nanoseconds % SECOND
