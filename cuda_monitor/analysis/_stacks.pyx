# distutils: language = c++
"""Sweeps through time that find the spans around many moments.

A span is a time in which a range was open on a thread. Every function takes the spans in start
order, the outer one first of two that begin together, and the moments in time order. Spans need not
nest, and none of the sweeps visits every open span at every moment.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint32_t, uint64_t
from libcpp.map cimport map
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.utility cimport pair
from libcpp.vector cimport vector

import numpy as np


def sections(
    const int64_t[:] times,
    const uint64_t[:] thread_ids,
    const int32_t[::1] chosen,
    host_changes,
):
    """Sort the chosen moments into sections, each of one thread and one host.

    A change gives a worker a new host. Host 0 stands for the host of thread 0, if that has one.
    Any other thread is its own host. Returns each moment's time and section, and a list of each
    section's thread and host.
    """
    cdef const int64_t[:] change_times = host_changes["start"]
    cdef const uint64_t[:] change_threads = host_changes["thread_id"]
    cdef const uint64_t[:] change_hosts = host_changes["host_id"]
    cdef int64_t[::1] found_times = np.empty(chosen.shape[0], np.int64)
    cdef int32_t[::1] found_sections = np.empty(chosen.shape[0], np.int32)
    cdef unordered_map[uint64_t, uint64_t] hosts
    cdef map[pair[uint64_t, uint64_t], int32_t] numbers
    cdef vector[pair[uint64_t, uint64_t]] keys
    cdef pair[uint64_t, uint64_t] key
    cdef uint64_t thread = 0, host
    cdef int32_t section = -1
    cdef Py_ssize_t row, change = 0
    with nogil:
        for row in range(chosen.shape[0]):
            found_times[row] = times[chosen[row]]
            while change < change_times.shape[0] and change_times[change] <= found_times[row]:
                hosts[change_threads[change]] = change_hosts[change]
                change += 1
                section = -1
            if section < 0 or thread_ids[chosen[row]] != thread:
                thread = host = thread_ids[chosen[row]]
                if thread and hosts.count(thread):
                    host = hosts[thread] or hosts[0] or thread
                key.first, key.second = thread, host
                if not numbers.count(key):
                    numbers[key] = keys.size()
                    keys.push_back(key)
                section = numbers[key]
            found_sections[row] = section
    return np.asarray(found_times), np.asarray(found_sections), keys


def runs(const int64_t[:] times, const uint64_t[:] thread_ids, const int64_t[::1] edges):
    """Number the moments from 1, alike for those of a thread that no edge lies between.

    The edges are times in order. A moment at an edge lies after it.
    """
    result = np.empty(times.shape[0], np.int32)
    cdef int32_t[::1] found = result
    cdef unordered_map[uint64_t, int32_t] latest  # By thread.
    cdef int32_t *run = NULL
    cdef int32_t count = 0, count_at_edge = 0
    cdef Py_ssize_t row, edge = 0
    with nogil:
        for row in range(times.shape[0]):
            while edge < edges.shape[0] and edges[edge] <= times[row]:
                edge += 1
                count_at_edge = count
            if row == 0 or thread_ids[row] != thread_ids[row - 1]:
                run = &latest[thread_ids[row]]
            if run[0] <= count_at_edge:
                count += 1
                run[0] = count
            found[row] = run[0]
    return result


def has_outer_first(spans):
    """Whether the longer comes first wherever two spans begin together."""
    cdef const int64_t[:] start = spans["start"]
    cdef const int64_t[:] end = spans["end"]
    cdef Py_ssize_t span = 1
    with nogil:
        while span < start.shape[0]:
            if start[span] == start[span - 1] and end[span] > end[span - 1]:
                break
            span += 1
    return span >= start.shape[0]


def innermost(spans, const int64_t[:] times, const uint64_t[:] thread_ids):
    """For each moment, the last span to begin of those that are open on its thread, or -1."""
    cdef const int64_t[:] start = spans["start"]
    cdef const int64_t[:] end = spans["end"]
    cdef const uint64_t[:] span_threads = spans["thread_id"]
    result = np.empty(times.shape[0], np.int32)
    cdef int32_t[::1] found = result
    cdef unordered_map[uint64_t, vector[int32_t]] stacks
    cdef vector[int32_t] *stack = NULL
    cdef Py_ssize_t row, span = 0
    with nogil:
        for row in range(times.shape[0]):
            if row == 0 or thread_ids[row] != thread_ids[row - 1]:
                stack = &stacks[thread_ids[row]]
            while span < start.shape[0] and start[span] <= times[row]:
                if end[span] > times[row]:
                    if span_threads[span] == thread_ids[row]:
                        stack.push_back(span)
                    else:
                        stacks[span_threads[span]].push_back(span)
                span += 1
            while not stack.empty() and end[stack.back()] <= times[row]:
                stack.pop_back()
            found[row] = -1 if stack.empty() else stack.back()
    return result


cdef struct Slice:
    int32_t span
    int32_t first
    int32_t stop


cdef struct Section:
    # The spans that have begun on the host and on the thread itself. The host's may be NULL.
    vector[int32_t] *stacks[2]
    int32_t spans_seen  # How many spans had begun at the section's last moment.
    int32_t next_position
    int32_t stop


def slices(
    spans,
    const int64_t[:] times,
    const int32_t[:] labels,
    const int32_t[:] section_ids,
    const uint64_t[:] section_threads,
    const uint64_t[:] section_hosts,
):
    """Arrange the moments so that those in any one span lie side by side.

    The moments come in sections. Those of one section are inside the spans of the same thread and
    host. Returns the moments' labels by section and then by time, and three arrays with a value
    for each span that holds moments of a section: the span, and where those moments begin and end.
    """
    cdef const int64_t[:] start = spans["start"]
    cdef const int64_t[:] end = spans["end"]
    cdef const uint64_t[:] span_threads = spans["thread_id"]
    result = np.empty(times.shape[0], np.int32)
    cdef int32_t[::1] order = result
    cdef unordered_map[uint64_t, vector[int32_t]] stacks
    cdef vector[Section] states = vector[Section](section_threads.shape[0])
    cdef vector[Slice] found
    cdef Section *section
    cdef Py_ssize_t row, index, span = 0
    with nogil:
        for row in range(times.shape[0]):
            states[section_ids[row]].stop += 1
        for index in range(section_threads.shape[0]):
            section = &states[index]
            section.next_position = states[index - 1].stop if index else 0
            section.stop += section.next_position
            if section_hosts[index] != section_threads[index]:
                section.stacks[0] = &stacks[section_hosts[index]]
            section.stacks[1] = &stacks[section_threads[index]]

        for row in range(times.shape[0]):
            while span < start.shape[0] and start[span] <= times[row]:
                stacks[span_threads[span]].push_back(span)
                span += 1
            section = &states[section_ids[row]]
            if section.spans_seen < span:
                for index in range(2):
                    if section.stacks[index]:
                        _begin_slices(found, section, section.stacks[index], end, times[row])
                section.spans_seen = span
            order[section.next_position] = row
            section.next_position += 1

        for index in range(<Py_ssize_t>found.size()):
            _end_slice(&found[index], end[found[index].span], times, order)
        for row in range(times.shape[0]):
            order[row] = labels[order[row]]
    if found.empty():
        return result, np.empty((3, 0), np.int32)
    return result, np.asarray(<int32_t[:found.size(), :3]><int32_t *>found.data()).T.copy()


cdef int _begin_slices(
    vector[Slice] &found,
    Section *section,
    vector[int32_t] *stack,
    const int64_t[:] end,
    int64_t now,
) except -1 nogil:
    """Of the spans that are new to the section, give the open ones a slice and forget the rest."""
    cdef size_t at, kept = stack.size()
    cdef int32_t span
    while kept and stack[0][kept - 1] >= section.spans_seen:
        kept -= 1
    for at in range(kept, stack.size()):
        span = stack[0][at]
        if end[span] > now:
            found.push_back(Slice(span, section.next_position, section.stop))
            stack[0][kept] = span
            kept += 1
    stack.resize(kept)
    return 0


cdef void _end_slice(
    Slice *found, int64_t end, const int64_t[:] times, const int32_t[::1] order
) noexcept nogil:
    """Move `stop` back to the first moment after the span. Most are near, so search outwards."""
    cdef int64_t inside = found.first, step = 1, middle
    while inside + step < found.stop and times[order[inside + step]] < end:
        inside += step
        step *= 2
    found.stop = min(found.stop, inside + step)
    while found.stop - inside > 1:
        middle = (inside + found.stop) // 2
        if times[order[middle]] < end:
            inside = middle
        else:
            found.stop = middle


cdef struct OpenSpan:
    int32_t span
    int32_t path  # The path from the outermost span to this one, or -1 if it was not asked for.
    int64_t first_end  # When the first ends of this span and those outside it.


cdef struct Stack:
    vector[OpenSpan] entries  # Outermost first.
    size_t unchanged  # How many of the entries were there at the last moment on this thread.


@cython.final
cdef class _PathFinder:
    cdef const int64_t[:] end
    cdef const uint32_t[:] name_id
    cdef list names
    cdef list texts
    cdef dict ids_by_text
    cdef unordered_map[string, int32_t] extensions  # By an outer path and the names added to it.
    cdef vector[uint32_t] key

    cdef int push(self, Stack *stack, int32_t span) except -1 nogil:
        cdef int64_t outer_end = INT64_MAX
        if not stack.entries.empty():
            outer_end = stack.entries.back().first_end
        stack.entries.push_back(OpenSpan(span, -1, min(outer_end, self.end[span])))
        return 0

    cdef int close(self, Stack *stack, int64_t now) except -1 nogil:
        """Drop the spans that have ended. Only those inside the outermost of them are touched."""
        cdef size_t size = stack.entries.size(), kept = size, at
        cdef int64_t first_end
        cdef int32_t span
        while kept and stack.entries[kept - 1].first_end <= now:
            kept -= 1
        stack.unchanged = min(stack.unchanged, kept)
        first_end = stack.entries[kept - 1].first_end if kept else INT64_MAX
        for at in range(kept, size):
            span = stack.entries[at].span
            if self.end[span] > now:
                first_end = min(first_end, self.end[span])
                stack.entries[kept] = OpenSpan(span, -1, first_end)
                kept += 1
        stack.entries.resize(kept)
        return 0

    cdef int32_t path(self, Stack *stack, size_t depth) except -1 nogil:
        """The path of a stack's outermost `depth` spans, built on the longest that is known."""
        cdef size_t known = depth, at
        while known and stack.entries[known - 1].path < 0:
            known -= 1
        cdef int32_t outer = stack.entries[known - 1].path if known else 0
        if known == depth:
            return outer
        self.key.assign(1, outer)
        for at in range(known, depth):
            self.key.push_back(self.name_id[stack.entries[at].span])
        cdef int32_t *found = &self.extensions[
            string(<char *>self.key.data(), self.key.size() * sizeof(uint32_t))
        ]
        if found[0] == 0:
            with gil:
                found[0] = self.add_text()
        stack.entries[depth - 1].path = found[0]
        return found[0]

    cdef int32_t add_text(self) except -1:
        """Write out the path that `key` stands for."""
        cdef size_t at
        parts = [self.texts[self.key[0]]] if self.key[0] else []
        for at in range(1, self.key.size()):
            parts.append(self.names[self.key[at]])
        text = "/".join(parts)
        path = self.ids_by_text.setdefault(text, len(self.texts))
        if path == len(self.texts):
            self.texts.append(text)
        return path


def paths(spans, names, const int64_t[:] times, const uint64_t[:] thread_ids):
    """For each moment, an index into a list of paths, and that list. Path 0 is that of no span."""
    cdef _PathFinder finder = _PathFinder()
    finder.end, finder.name_id = spans["end"], spans["name_id"]
    finder.names, finder.texts, finder.ids_by_text = list(names), [""], {}
    if len(spans) and spans["name_id"].max() >= len(names):
        raise IndexError("A range refers to a name that the trace does not have.")
    cdef const int64_t[:] start = spans["start"]
    cdef const uint64_t[:] span_threads = spans["thread_id"]
    result = np.empty(times.shape[0], np.int32)
    cdef int32_t[::1] found = result
    cdef unordered_map[uint64_t, Stack] stacks
    cdef Stack *stack = NULL
    cdef Py_ssize_t row, span = 0
    with nogil:
        for row in range(times.shape[0]):
            while span < start.shape[0] and start[span] <= times[row]:
                if finder.end[span] > times[row]:
                    finder.push(&stacks[span_threads[span]], span)
                span += 1
            if row == 0 or thread_ids[row] != thread_ids[row - 1]:
                stack = &stacks[thread_ids[row]]
            finder.close(stack, times[row])
            # The part that has lasted gets a path too, since the next stack is likely to share it.
            finder.path(stack, stack.unchanged)
            stack.unchanged = stack.entries.size()
            found[row] = finder.path(stack, stack.unchanged)
    return result, finder.texts
