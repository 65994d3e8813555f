# distutils: language = c++
"""One sweep through time that finds the stack of ranges around each of many moments."""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint32_t, uint64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

import numpy as np


cdef struct Frame:
    int32_t parent
    int32_t span
    int32_t depth
    int32_t repeated  # Whether a frame further out has the same name.


cdef struct Open:
    int32_t span
    int32_t frame


cdef cppclass Thread:
    vector[Open] stack  # Outermost first.
    size_t framed  # How many of the stack's entries have an up-to-date frame.
    int32_t base  # The frame that the stack stands on: another thread's, for a worker.
    int64_t first_end
    bint worker
    bint listed

    Thread() nogil:
        this.framed = 0
        this.base = -1
        this.first_end = INT64_MAX
        this.worker = False
        this.listed = False


@cython.final
@cython.auto_pickle(False)
cdef class _Sweep:
    cdef const int64_t[:] start
    cdef const int64_t[:] end
    cdef const uint64_t[:] range_id
    cdef const uint32_t[:] name_id
    cdef unordered_map[uint64_t, Thread] threads
    cdef vector[Thread *] hosts  # The threads, workers aside, that may have a range open.
    cdef vector[Frame] frames
    cdef int32_t[::1] open_by_name  # How many ranges of each name are on a stack.

    cdef bint encloses(self, int32_t span, int32_t other) noexcept nogil:
        """Whether `span` is further out than `other`, which began no later."""
        if self.start[span] != self.start[other]:
            return False
        if self.end[span] != self.end[other]:
            return self.end[span] > self.end[other]
        return self.range_id[span] < self.range_id[other]

    cdef int push(self, Thread *thread, int32_t span) except -1 nogil:
        self.close(thread, self.start[span])
        cdef size_t at = thread.stack.size()
        while at and self.encloses(span, thread.stack[at - 1].span):
            at -= 1
        cdef Open entry
        entry.span, entry.frame = span, -1
        thread.stack.insert(thread.stack.begin() + at, entry)
        self.open_by_name[self.name_id[span]] += 1
        thread.framed = min(thread.framed, at)
        thread.first_end = min(thread.first_end, self.end[span])
        if not thread.worker and not thread.listed:
            thread.listed = True
            self.hosts.push_back(thread)
        return 0

    cdef void close(self, Thread *thread, int64_t now) noexcept nogil:
        """Drop the ranges that have ended, which need not be the innermost."""
        if now < thread.first_end:
            return
        cdef size_t kept = 0, at
        thread.first_end = INT64_MAX
        for at in range(thread.stack.size()):
            if self.end[thread.stack[at].span] > now:
                thread.first_end = min(thread.first_end, self.end[thread.stack[at].span])
                thread.stack[kept] = thread.stack[at]
                kept += 1
            else:
                self.open_by_name[self.name_id[thread.stack[at].span]] -= 1
                thread.framed = min(thread.framed, kept)
        while thread.stack.size() > kept:
            thread.stack.pop_back()

    cdef bint is_later(self, Thread *thread, Thread *other) noexcept nogil:
        cdef int32_t span = thread.stack.back().span, rival = other.stack.back().span
        if self.start[span] != self.start[rival]:
            return self.start[span] > self.start[rival]
        return self.range_id[span] > self.range_id[rival]

    cdef Thread *latest_host(self, int64_t now) noexcept nogil:
        """The thread, workers aside, whose innermost open range began most recently."""
        cdef Thread *latest = NULL
        cdef Thread *thread
        cdef Py_ssize_t at
        for at in range(<Py_ssize_t>self.hosts.size() - 1, -1, -1):
            thread = self.hosts[at]
            self.close(thread, now)
            if thread.stack.empty():
                thread.listed = False
                self.hosts[at] = self.hosts.back()
                self.hosts.pop_back()
            elif latest == NULL or self.is_later(thread, latest):
                latest = thread
        return latest

    cdef int32_t top(self, Thread *thread, int64_t now) except -2 nogil:
        """The innermost frame of a thread. Frames are made only for stacks that are asked for."""
        cdef Thread *host = self.latest_host(now) if thread.worker else NULL
        cdef int32_t frame = -1 if host == NULL else self.top(host, now)
        self.close(thread, now)
        if frame != thread.base:
            thread.base, thread.framed = frame, 0
        if thread.framed:
            frame = thread.stack[thread.framed - 1].frame
        while thread.framed < thread.stack.size():
            frame = self.add_frame(frame, thread.stack[thread.framed].span)
            thread.stack[thread.framed].frame = frame
            thread.framed += 1
        return frame

    cdef int32_t add_frame(self, int32_t parent, int32_t span) except -2 nogil:
        cdef Frame frame
        frame.parent, frame.span = parent, span
        frame.depth = 0 if parent < 0 else self.frames[parent].depth + 1
        if self.open_by_name[self.name_id[span]] == 1:
            parent = -1
        while parent >= 0 and self.name_id[self.frames[parent].span] != self.name_id[span]:
            parent = self.frames[parent].parent
        frame.repeated = parent >= 0
        self.frames.push_back(frame)
        return self.frames.size() - 1


def sweep(spans, workers, const int64_t[:] times, const uint64_t[:] thread_ids):
    """The innermost frame at each moment, and the frames' parent, span, depth and repeated flag.

    Both `spans` (start, end, thread_id, range_id, name_id) and `times` are in time order.
    """
    cdef _Sweep state = _Sweep()
    state.start, state.end = spans["start"], spans["end"]
    state.range_id, state.name_id = spans["range_id"], spans["name_id"]
    state.open_by_name = np.zeros(int(spans["name_id"].max(initial=0)) + 1, np.int32)
    cdef const uint64_t[:] span_threads = spans["thread_id"]
    cdef uint64_t thread_id
    for thread_id in workers:
        state.threads[thread_id].worker = True

    result = np.empty(times.shape[0], np.int32)
    cdef int32_t[::1] tops = result
    cdef Thread *thread = NULL
    cdef Py_ssize_t row, span = 0
    with nogil:
        for row in range(times.shape[0]):
            while span < span_threads.shape[0] and state.start[span] <= times[row]:
                state.push(&state.threads[span_threads[span]], span)
                span += 1
            if row == 0 or thread_ids[row] != thread_ids[row - 1]:
                thread = &state.threads[thread_ids[row]]
            tops[row] = state.top(thread, times[row])
    if state.frames.empty():
        return result, np.empty((4, 0), np.int32)
    frames = np.asarray(<int32_t[:state.frames.size(), :4]><int32_t *>state.frames.data())
    return result, frames.T.copy()
