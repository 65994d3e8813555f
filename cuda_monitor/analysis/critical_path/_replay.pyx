"""The times that follow from a program's dependencies, and the chain that decides the last one.

`dependencies.py` explains the links and the delays. Each link leads to an earlier row, so one pass
in the order of the launches finds every time.
"""

import numpy as np

from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t

# What decided a time. These are the values of `dependencies.Cause`.
cdef enum:
    HOST, THREAD, CALL, WAIT, LAUNCH, STREAM, EVENT, WORK


cdef inline int64_t _at(const int64_t[::1] times, int32_t row) noexcept nogil:
    return times[row] if row >= 0 else 0


def replay(links, delays, int64_t unlinked):
    """The starts and ends of the calls and of the work, and the causes of all but the last.

    A call whose `wake` is `unlinked` waits for nothing.
    """
    cdef const int32_t[::1] after = links.after, same_thread = links.same_thread
    cdef const int32_t[::1] awaited = links.awaited, owner = links.owner, launch = links.launch
    cdef const int32_t[::1] same_stream = links.same_stream, other_stream = links.other_stream
    cdef const int32_t[:, ::1] also_awaited = links.also_awaited
    cdef const int64_t[::1] pause = delays.pause, thread_pause = delays.thread_pause
    cdef const int64_t[::1] cost = delays.cost, wake = delays.wake, latency = delays.latency
    cdef const int64_t[::1] gap = delays.gap, event_gap = delays.event_gap
    cdef const int64_t[::1] duration = delays.duration
    cdef Py_ssize_t calls = after.shape[0], rows = owner.shape[0], call, device, row = 0

    times = [np.zeros(count, np.int64) for count in (calls, calls, rows, rows)]
    causes = [np.zeros(count, np.uint8) for count in (calls, calls, rows)]
    cdef int64_t[::1] call_start = times[0], call_end = times[1], start = times[2], end = times[3]
    cdef uint8_t[::1] why_called = causes[0], why_returned = causes[1], why_started = causes[2]
    cdef int64_t time

    with nogil:
        for call in range(-1, calls):
            if call >= 0:
                call_start[call] = _at(call_end, after[call]) + pause[call]
                time = _at(call_end, same_thread[call]) + thread_pause[call]
                if time > call_start[call]:
                    call_start[call], why_called[call] = time, THREAD
            while row < rows and owner[row] <= call:
                start[row], why_started[row] = _at(call_start, launch[row]) + latency[row], LAUNCH
                time = _at(end, same_stream[row]) + gap[row]
                if time >= start[row]:
                    start[row], why_started[row] = time, STREAM
                time = _at(end, other_stream[row]) + event_gap[row]
                if time >= start[row]:
                    start[row], why_started[row] = time, EVENT
                end[row] = start[row] + duration[row]
                row += 1
            if call >= 0:
                call_end[call], why_returned[call] = call_start[call] + cost[call], CALL
                time = _at(end, awaited[call]) + wake[call]
                if time > call_end[call]:
                    call_end[call], why_returned[call] = time, WAIT
                for device in range(also_awaited.shape[1]):
                    if also_awaited[call, device] >= 0 and wake[call] != unlinked:
                        time = end[also_awaited[call, device]]
                        if time > call_end[call]:
                            call_end[call], why_returned[call] = time, WAIT
    return (*times, *causes)


def walk_back(links, times, int32_t last):
    """The causes that lead to the end of the work `last`, latest first, and each one's row."""
    cdef const int32_t[::1] after = links.after, same_thread = links.same_thread
    cdef const int32_t[::1] awaited = links.awaited, launch = links.launch
    cdef const int32_t[::1] same_stream = links.same_stream, other_stream = links.other_stream
    cdef const uint8_t[::1] why_called = times.why_called, why_returned = times.why_returned
    cdef const uint8_t[::1] why_started = times.why_started
    most = 2 * (after.shape[0] + launch.shape[0])
    found_causes, found_rows = np.empty(most, np.int8), np.empty(most, np.int32)
    cdef int8_t[::1] causes = found_causes
    cdef int32_t[::1] rows = found_rows
    cdef Py_ssize_t count = 0
    cdef int32_t row = last
    cdef int cause = WORK

    with nogil:
        while row >= 0:
            causes[count], rows[count] = cause, row
            count += 1
            if cause == WORK:
                cause = why_started[row]
            elif cause == CALL:
                cause = why_called[row]
            elif cause == LAUNCH:
                row = launch[row]
                cause = why_called[row] if row >= 0 else HOST
            elif cause == HOST or cause == THREAD:
                row = after[row] if cause == HOST else same_thread[row]
                cause = why_returned[row] if row >= 0 else CALL
            elif cause == WAIT:
                row, cause = awaited[row], WORK
            else:
                row = same_stream[row] if cause == STREAM else other_stream[row]
                cause = WORK
    return found_causes[:count], found_rows[:count]
