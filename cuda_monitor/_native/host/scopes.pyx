"""The fast part of `cm.scope`: the list of open scopes, and each monitor's log of closed ones.

The GIL guards everything here.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from cuda_monitor._native.buffers.memory cimport block_extend, block_free, block_take
from cuda_monitor._native.host.clock cimport now
from cuda_monitor._native.host.thread_state cimport id_before_fork, this_thread
from cuda_monitor._native.origins.current cimport note_scope
from cuda_monitor._native.origins.scope_history cimport leave_scope

import sys
from functools import partial

from cuda_monitor.tables.schema import SOURCE_SCOPE, SOURCE_TASK


# Rows of the `ranges` and `task_runs` tables.
cdef struct RangeRow:
    int64_t start
    int64_t end
    uint64_t thread_id
    uint64_t id
    uint32_t name_id
    uint32_t metadata_id
    uint32_t domain_id
    uint8_t source


cdef struct TaskRunRow:
    int64_t start
    int64_t end
    uint64_t thread_id
    uint64_t range_id
    uint32_t name_id


cdef size_t STRING_OVERHEAD = 128
cdef uint8_t PLAIN = SOURCE_SCOPE, SUSPENDED = SOURCE_TASK
cdef dict modules = sys.modules
cdef list logs = []
cdef object get_running_loop = None
cdef object enter_task = None, encode_metadata = None, decorate = None
cdef PyObject* newest = NULL
cdef uint64_t last_id = 0


def configure(on_enter_task, on_metadata, on_decorate):
    """Plug in the parts that are written in Python."""
    global enter_task, encode_metadata, decorate
    enter_task, encode_metadata, decorate = on_enter_task, on_metadata, on_decorate


cdef object running_loop():
    global get_running_loop
    if get_running_loop is None:
        if "asyncio" not in modules:
            return None
        get_running_loop = getattr(modules["asyncio"], "_get_running_loop", None)
    return None if get_running_loop is None else get_running_loop()


@cython.final
@cython.freelist(16)
cdef class Scope:
    """Names the GPU work that is launched inside it. A context manager and a decorator."""

    cdef readonly str name
    cdef dict metadata
    cdef str metadata_text
    cdef PyObject* older  # Neighbours in the list of open scopes, which owns no references.
    cdef PyObject* newer
    cdef readonly bint is_open
    cdef bint was_suspended
    cdef uint64_t id
    cdef uint32_t thread_id
    cdef int64_t start  # 0 if nothing was recording then.
    cdef int64_t resumed  # -1 while its task is suspended.
    cdef uint64_t history_serial  # Its entry in `scope_history`, or 0.
    cdef object task_exit
    cdef object task  # Its asyncio task, if nothing was recording when it was entered.
    cdef list copies  # A scope for each further entry while it is open, as in a recursion.

    def __dealloc__(self):
        if self.is_open:
            unlink(self)

    def __repr__(self):
        return f"cm.scope({self.name!r})"

    def __reduce__(self):
        """A copy is closed, and has the metadata as it is stored: a tensor is not copied."""
        import json

        metadata = json.loads(encode_metadata(self.metadata or {}))
        return partial(scope, self.name, **metadata), ()

    def __call__(self, function):
        return decorate(self.name, self.metadata or {}, function)

    def __enter__(self):
        cdef Scope entry = self
        if self.is_open:
            entry = new_scope(self.name, self.metadata)
            if self.copies is None:
                self.copies = []
            self.copies.append(entry)
        link(entry)
        loop = running_loop()
        if logs:
            if loop is not None:
                entry.task_exit = enter_task(entry, loop)
            entry.start = entry.resumed = now()
            entry.show_open(logs)
        elif loop is not None:
            entry.task = modules["asyncio"].current_task(loop)
        return self

    def __exit__(self, kind, error, traceback):
        cdef Scope entry = self.own_entry() if self.copies else self
        if not entry.is_open:
            return
        if logs:
            entry.write(logs, now())
        unlink(entry)
        entry.task = None
        if entry.task_exit is not None:
            task_exit, entry.task_exit = entry.task_exit, None
            task_exit()

    cdef Scope own_entry(self):
        """The newest entry that is running on this thread."""
        cdef uint32_t thread_id = this_thread().id
        cdef Scope entry
        for entry in self.copies[::-1]:
            if entry.thread_id == thread_id and entry.resumed >= 0:
                self.copies.remove(entry)
                return entry
        return self if self.is_open else self.copies.pop()

    def _suspend(self):
        """Its task has yielded: what the thread launches now is not inside it."""
        if self.is_open and self.resumed >= 0:
            self.was_suspended = True
            self.write_run(logs, now())
            self.resumed = -1
            leave_history(self)

    def _resume(self):
        if self.resumed < 0:
            self.resumed = now()
            if self.is_open:
                self.history_serial = note_scope(self.name)
                self.show_open(logs)

    cdef join_task(self):
        """Recording begins. Follow the turns of its task if that is running, else suspend it."""
        task, self.task = self.task, None
        loop = running_loop()
        if loop is not None and modules["asyncio"].current_task(loop) is task:
            self.task_exit = enter_task(self, loop)
        else:
            self.was_suspended = True
            self.resumed = -1
            leave_history(self)

    cdef bint fill_row(self, RangeRow* row, ScopeLog log, int64_t end, str metadata) except -1:
        """False if the log has no room for its texts."""
        memset(row, 0, sizeof(RangeRow))
        row.thread_id = self.thread_id
        row.id = self.id
        row.source = SUSPENDED if self.was_suspended else PLAIN
        row.start = max(self.start, log.since)
        row.end = max(end, row.start)
        return log.intern(self.name, &row.name_id) and log.intern(metadata, &row.metadata_id)

    cdef show_open(self, list targets):
        """Tell the logs' observers. A task's scope is shown only from when it last resumed."""
        cdef RangeRow row
        cdef ScopeLog log
        for log in targets:
            if log.observer == NULL or self.resumed < 0:
                continue
            # It is not kept, since the values may change before the scope closes.
            text = self.metadata_text or (encode_metadata(self.metadata) if self.metadata else None)
            if self.fill_row(&row, log, 0, text) and log.observer:
                row.start, row.source = max(row.start, self.resumed), PLAIN
                log.observer("open_scope", &row, sizeof(row))

    cdef write(self, list targets, int64_t end):
        cdef RangeRow row
        cdef ScopeLog log
        if self.metadata and self.metadata_text is None:
            self.metadata_text = encode_metadata(self.metadata)
        for log in targets:
            if self.fill_row(&row, log, end, self.metadata_text):
                log.append(&log.ranges, &row, sizeof(row))
        if self.was_suspended and self.resumed >= 0:
            self.write_run(targets, end)

    cdef write_run(self, list targets, int64_t end):
        cdef TaskRunRow row
        cdef ScopeLog log
        memset(&row, 0, sizeof(row))
        row.thread_id = self.thread_id
        row.range_id = self.id
        for log in targets:
            row.start = max(self.resumed, log.since)
            row.end = max(end, row.start)
            if log.intern(self.name, &row.name_id):
                log.append(&log.runs, &row, sizeof(row))


cdef inline Scope new_scope(str name, dict metadata):
    cdef Scope result = Scope.__new__(Scope)
    result.name = name
    result.metadata = metadata
    return result


def scope(name, /, **metadata):
    """Name the GPU work launched inside a `with` block or a decorated function.

    Scopes nest, belong to their thread or asyncio task, and cost almost nothing while nothing
    records. Inside code that torch.compile compiles, they are left out.

    Args:
        name: What summaries call the scope. Used bare, as `@cm.scope`, it is the function's name.
        **metadata: Values to store with the scope, as JSON.

    Returns:
        A context manager that is also a decorator. It can be kept, entered again, copied and
        pickled.

    Example:
        with cm.scope("step", epoch=3):
            loss = model(batch)

        @cm.scope("load")
        def load_batch(): ...
    """
    if type(name) is not str:
        if callable(name):
            return decorate(getattr(name, "__qualname__", repr(name)), metadata, name)
        name = str.__str__(str(name))  # The outer call turns a subclass of str into a plain one.
    return new_scope(name, metadata)


scope.__module__ = "cuda_monitor"  # Pickles then hold the public name, which later releases keep.


cdef inline void link(Scope entry) noexcept:
    global newest, last_id
    last_id += 1
    entry.id = last_id
    entry.thread_id = this_thread().id
    entry.start = entry.resumed = 0
    entry.was_suspended = False
    entry.is_open = True
    entry.history_serial = note_scope(entry.name)
    entry.older = newest
    entry.newer = NULL
    if newest:
        (<Scope>newest).newer = <PyObject*>entry
    newest = <PyObject*>entry


cdef inline void unlink(Scope entry) noexcept:
    global newest
    entry.is_open = False
    leave_history(entry)
    if entry.older:
        (<Scope>entry.older).newer = entry.newer
    if entry.newer:
        (<Scope>entry.newer).older = entry.older
    else:
        newest = entry.older


cdef inline void leave_history(Scope entry) noexcept:
    if entry.history_serial:
        leave_scope(entry.history_serial)
        entry.history_serial = 0


cdef list open_entries():
    """The open scopes, oldest first."""
    cdef list entries = []
    cdef PyObject* entry = newest
    while entry:
        entries.append(<Scope>entry)
        entry = (<Scope>entry).older
    return entries[::-1]


def open_scopes():
    """(thread id, name, start) of each open scope, oldest first. An unknown start is 0."""
    cdef Scope entry
    return [(entry.thread_id, entry.name, entry.start) for entry in open_entries()]


def after_fork():
    """In a child: nothing records, and only this thread's scopes live on."""
    global logs
    cdef Scope entry
    cdef uint32_t parent_thread = id_before_fork()
    logs = []
    for entry in open_entries():
        if entry.thread_id == parent_thread:
            entry.thread_id = this_thread().id
        else:
            unlink(entry)


@cython.final
cdef class ScopeLog:
    """The scopes that closed while one monitor recorded."""

    def __cinit__(self, Budget budget not None, int64_t since):
        self.budget = budget
        self.since = since
        self.ranges.may_spill = self.runs.may_spill = True
        self.ids = {"": 0}

    def __dealloc__(self):
        block_free(&self.ranges)
        block_free(&self.runs)

    def start(self):
        """Log every scope that closes from now on."""
        global logs
        cdef Scope entry
        logs = [*logs, self]
        for entry in open_entries():
            if entry.task is not None:
                entry.join_task()

    @property
    def active(self):
        """Whether it is between `start` and `stop`."""
        return self in logs

    def stop(self):
        """Log the open scopes as if they closed now, and no more after."""
        global logs
        if self.active:
            logs = [log for log in logs if log is not self]
            self.add_open()

    def add_open(self):
        """Log the open scopes as if they closed now."""
        cdef int64_t end = now()
        cdef Scope entry
        for entry in open_entries():
            entry.write([self], end)

    def take(self):
        """Give up what was logged: (ranges' memory, runs' memory, strings, dropped)."""
        ids, self.ids = self.ids, {"": 0}
        self.budget.release(self.string_bytes)
        dropped, self.dropped, self.string_bytes = self.dropped, 0, 0
        ranges = block_take(&self.ranges, self.budget)
        taken = ranges, block_take(&self.runs, self.budget), list(ids), dropped
        if self.observer:
            self.observer(NULL, NULL, 0)
            self.observe(self.observer)
        return taken

    cdef observe(self, ScopeObserver observer):
        """Show it what has been logged and what is open, and from now on each thing that is added.

        It is called without a name when the log is taken. The log must not have spilled yet.
        """
        cdef Scope entry
        self.observer = observer
        for text in list(self.ids)[1:]:
            self.show_text(text)
        if self.ranges.used:
            observer("ranges", self.ranges.data, self.ranges.used)
        if self.runs.used:
            observer("task_runs", self.runs.data, self.runs.used)
        for entry in open_entries():
            entry.show_open([self])

    cdef show_text(self, str text):
        cdef bytes encoded = text.encode("utf-8", "surrogatepass")
        self.observer("scope_text", <const char*>encoded, len(encoded))

    cdef bint intern(self, str text, uint32_t* string_id) except -1:
        found = 0 if text is None else self.ids.get(text)
        if found is None:
            if not self.budget.reserve(STRING_OVERHEAD + len(text)):
                self.dropped += 1
                return False
            self.string_bytes += STRING_OVERHEAD + len(text)
            found = self.ids[text] = len(self.ids)
            if self.observer:
                self.show_text(text)
        string_id[0] = found
        return True

    cdef void append(self, Block* block, const void* row, size_t size) noexcept:
        if block_extend(block, self.budget, size):
            memcpy(block.data + block.used, row, size)
            block.used += size
            if self.observer:
                self.observer("ranges" if block == &self.ranges else "task_runs", row, size)
        else:
            self.dropped += 1
