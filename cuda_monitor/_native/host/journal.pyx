"""Writes out the rows that an agent has yet to save, when Python is late with them.

Saving needs the GIL, which a native call can keep for any time. So a thread without it copies the
new rows of one recording ten times a second. If their batch is overdue, it flushes CUPTI itself and
writes the copies as segments, of which `run` makes a trace: see `cli/spool/journal.py`. That trace
goes again as the batch is saved. A process has one journal at most.
"""

from libc cimport errno
from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport rename, snprintf
from libc.stdlib cimport free
from libc.string cimport strchr, strlen
from posix.fcntl cimport O_CLOEXEC, O_CREAT, O_TRUNC, O_WRONLY, open
from posix.stat cimport mkdir
from posix.unistd cimport close, getpid, usleep, write

from cuda_monitor._disk_room cimport may_write
from cuda_monitor._native.buffers.pool cimport PoolBuffer
from cuda_monitor._native.buffers.queue cimport oldest_with_records
from cuda_monitor._native.buffers.queue_state cimport QueueState, queue_with_window
from cuda_monitor._native.decode.decoder cimport Decoder
from cuda_monitor._native.host cimport devices
from cuda_monitor._native.host cimport journal_entries as entries
from cuda_monitor._native.host.journal_entries cimport NAME_BYTES, Entry, Segment, add_chunk
from cuda_monitor._native.host.scopes cimport ScopeLog
from cuda_monitor._native.origins.captures cimport LabelRow, copy_labels
from cuda_monitor._native.origins.tree cimport node_keys, text_with_id
from cuda_monitor._native.system cimport (
    atomic_add,
    atomic_get,
    atomic_set,
    pthread_detach,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    pthread_t,
    start_thread,
    steady,
)
from cuda_monitor._native.workarounds.entry cimport flush_aside

import os

from cuda_monitor._disk_room import read_chosen_reserve


cdef enum:
    FOLDER_BYTES = 4096  # The system takes no longer path.
    PATH_BYTES = FOLDER_BYTES + 2 * NAME_BYTES
    PREFIX_BYTES = NAME_BYTES - 32
    TICK_US = 100_000
    POLL_US = 10_000


cdef int64_t LATE_TAKE_NS = 150_000_000
cdef int64_t LATE_SAVE_NS = 250_000_000
cdef int64_t GPU_PATIENCE_NS = 2_000_000_000
cdef int64_t LAST_WRITE_PATIENCE_NS = 4_000_000_000

cdef void* decoder
cdef devices.Driver driver
cdef bytes compilations_owner
cdef int64_t interval_ns
cdef size_t owner, writes_asked, writes_done

# This is taken before the decoder's lock, and never with the GIL. It guards the files, and these.
cdef pthread_mutex_t writing
cdef int64_t saved_at
cdef char journal_folder[FOLDER_BYTES]
cdef char trace_prefix[PREFIX_BYTES]
cdef Segment header, device_chunks
cdef bytes header_owner


cdef void path_of(char* path, const Entry* entry, const char* file) noexcept nogil:
    snprintf(path, PATH_BYTES, "%s/%s/%s", journal_folder, entry.name, file)


cdef bint write_all(int file, Segment segment) noexcept nogil:
    cdef ssize_t count = 1
    while segment.size and count > 0:
        count = write(file, segment.data, segment.size)
        segment = Segment(segment.data + max(count, 0), segment.size - max(count, 0))
    return not segment.size


cdef void create_folders(char* path) noexcept nogil:
    """Those on the way to its last part."""
    cdef char* slash = strchr(path + 1, c"/")
    while slash:
        slash[0] = 0
        mkdir(path, 0o777)
        slash[0] = c"/"
        slash = strchr(slash + 1, c"/")


cdef bint write_segment(Entry* entry, Segment segment) noexcept nogil:
    """A segment gets its number only once it is whole."""
    cdef char draft[PATH_BYTES]
    cdef char target[PATH_BYTES]
    cdef char number[32]
    if not entry.written_segments:
        # Its trace gets this name too, so it ends in a number that no other trace's does.
        snprintf(entry.name, NAME_BYTES, "%s-%lld", trace_prefix, <long long>(entry.began // 1000))
    snprintf(number, sizeof(number), "%zu", entry.written_segments)
    path_of(draft, entry, "draft")
    path_of(target, entry, number)
    cdef int file = -1
    for _ in range(2):  # Another process removes the journals' folder whenever that is empty.
        if file < 0 and not entry.written_segments:
            create_folders(draft)
        if file < 0:
            file = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0o666)
    cdef bint is_written = may_write(file, segment.size)
    if is_written and not entry.written_segments:
        is_written = write_all(file, header) and write_all(file, device_chunks)
    is_written = is_written and write_all(file, segment)
    entry.written_segments += 1
    return not close(file) and is_written and not rename(draft, target)


cdef bint add_new_origins(Entry* entry, Segment* segment) noexcept nogil:
    """Each entry gets the whole tree of origins, since each becomes a trace of its own."""
    cdef size_t count, size
    # Labels name nodes, and nodes name texts, so they are read in that order.
    cdef LabelRow* labels = copy_labels(&entry.written_label_changes, &count)
    cdef bint is_added = True
    if labels:
        is_added = add_chunk(segment, "labels", labels, count * sizeof(LabelRow))
        free(labels)
    cdef const uint64_t* keys = node_keys(&count) + entry.written_nodes
    is_added &= add_chunk(segment, "nodes", keys, 8 * (count - entry.written_nodes))
    entry.written_nodes = count
    cdef const char* text = text_with_id(entry.written_texts + 1, &size)
    while text:
        is_added &= add_chunk(segment, "node_text", text, size)
        entry.written_texts += 1
        text = text_with_id(entry.written_texts + 1, &size)
    return is_added


cdef void write_entries() noexcept nogil:
    cdef Entry* entry = entries.entry_after(NULL)
    cdef Segment segment
    while entry:
        if entries.take_unwritten(entry, &segment):
            if not (add_new_origins(entry, &segment) and write_segment(entry, segment)):
                entries.give_up(entry)
            free(segment.data)
        entry = entries.entry_after(entry)


cdef int rename_all(const char* paths) noexcept nogil:
    """Each path ends in a zero, and the list in an empty one. Returns the first error."""
    cdef const char* target
    while paths[0]:
        target = paths + strlen(paths) + 1
        if rename(paths, target):
            return errno.errno
        paths = target + strlen(target) + 1
    return 0


cdef bint discard_saved_entries(int64_t until) noexcept nogil:
    """True if any of them had files."""
    cdef Entry* entry = entries.remove_taken_entry(until)
    cdef bint had_files = False
    while entry:
        if entry.written_segments:
            had_files = True
            hide_files(entry)
        free(entry)
        entry = entries.remove_taken_entry(until)
    return had_files


cdef void hide_files(const Entry* entry) noexcept nogil:
    """The segments go first, which tells `run` that the trace is meant to."""
    cdef char path[PATH_BYTES]
    cdef char hidden[PATH_BYTES]
    path_of(path, entry, "")
    snprintf(hidden, PATH_BYTES, "%s/.%s/segments", journal_folder, entry.name)
    create_folders(hidden)
    rename(path, hidden)
    snprintf(path, PATH_BYTES, "%s/../%s", journal_folder, entry.name)
    snprintf(hidden, PATH_BYTES, "%s/.%s/trace", journal_folder, entry.name)
    rename(path, hidden)


cdef void wait_for_gpu() noexcept nogil:
    """Flush until the buffers that CUPTI holds now have come back."""
    cdef QueueState* queue = queue_with_window(decoder)
    cdef int64_t began = steady()
    cdef const PoolBuffer* held
    cdef bint is_waiting = queue != NULL
    while is_waiting and steady() - began < GPU_PATIENCE_NS:
        flush_aside(decoder)
        usleep(POLL_US)
        pthread_mutex_lock(&queue.lock)
        held = oldest_with_records(queue)
        is_waiting = held and held.lent_at < began
        pthread_mutex_unlock(&queue.lock)


cdef bint is_python_late() noexcept nogil:
    cdef int64_t taken_at = entries.last_taken_at()
    if entries.entry_after(NULL).written_segments:
        return True  # Such rows are old, however recently another batch was saved.
    if taken_at > saved_at:
        return steady() > taken_at + LATE_SAVE_NS
    return steady() > saved_at + interval_ns + LATE_TAKE_NS


cdef void describe_devices() noexcept nogil:
    """Python may not have run since CUDA was initialised. The text is as in a spool."""
    cdef char text[512]
    cdef devices.Description found
    cdef int ordinal, size
    for ordinal in range(devices.count(driver)):
        found = devices.describe(driver, ordinal)
        size = snprintf(
            text, sizeof(text), "%d %d %zu %zu %zu %d.%d %s", ordinal, found.multiprocessors,
            found.memory_bytes, found.memory_bytes_per_s, found.clock_hz, found.major, found.minor,
            found.name
        )
        add_chunk(&device_chunks, "device", text, size)
        size = snprintf(text, sizeof(text), "%d %zu", ordinal, found.resident_threads)
        add_chunk(&device_chunks, "resident_threads", text, size)


cdef void take_a_turn() noexcept nogil:
    cdef size_t asked = atomic_get(&writes_asked)
    cdef bint is_last = asked != writes_done
    cdef bint is_due = is_last or is_python_late()
    if is_last:
        wait_for_gpu()
    if is_due:
        flush_aside(decoder)
    entries.copy_new_rows()
    if not device_chunks.size:
        describe_devices()
    if is_due:
        write_entries()
    atomic_set(&writes_done, asked)


cdef void* keep_journal(void* unused) noexcept nogil:
    while is_kept():
        usleep(TICK_US)
        pthread_mutex_lock(&writing)
        if is_kept():
            take_a_turn()
        pthread_mutex_unlock(&writing)
    return NULL


cdef bint is_kept() noexcept nogil:
    """A forked child has no thread for it."""
    return atomic_get(&owner) == <size_t>getpid()


cdef void write_last_records(bint is_exiting) noexcept nogil:
    """Have all that was launched written, as Python cannot save. This is safe in a signal handler.

    It gives up in time, since the caller may hold a lock that writing needs.
    """
    cdef size_t ticket = atomic_add(&writes_asked, 1)
    cdef int64_t deadline = steady() + LAST_WRITE_PATIENCE_NS
    while is_kept() and atomic_get(&writes_done) < ticket and steady() < deadline:
        usleep(POLL_US)
    if is_exiting:  # CUPTI is about to be destroyed, so no flush may follow.
        atomic_set(&owner, 0)


WRITE_LAST_RECORDS = <size_t>write_last_records


def begin(
    Decoder source not None, ScopeLog scopes not None, signs_of_use, bytes folder not None,
    int64_t began, double interval, description
):
    """Keep a journal of a recording whose batches are taken every `interval` seconds.

    Its segments go under `folder`. `description` is as for `commit`.
    """
    global decoder, driver, interval_ns
    cdef pthread_t thread
    snprintf(journal_folder, FOLDER_BYTES, "%s", <const char*>folder)
    decoder, interval_ns = <void*>source, <int64_t>(interval * 1e9)
    read_chosen_reserve()
    with nogil:
        driver = devices.look_up()
    entries.follow(source, scopes, signs_of_use, began)
    pthread_mutex_init(&writing, NULL)
    commit((), 0, description, b"[]")
    atomic_set(&owner, getpid())
    if start_thread(&thread, keep_journal, NULL):
        end(False)
    else:
        pthread_detach(thread)


def commit(renames, int64_t until, description, bytes open_ranges not None):
    """Put the files of a batch in place, and the trace that stood in for it out of sight.

    That is one step, which no wait for the GIL can split. `until` is when the batch ends.
    `description` is how the names of later traces begin, and their first segment. The next entry
    gets `open_ranges`. Returns whether there is anything to delete.
    """
    global header, header_owner, saved_at
    cdef bytes paths = b"".join(os.fsencode(path) + b"\0" for pair in renames for path in pair)
    cdef bytes prefix = description[0], first_chunks = description[1]
    cdef const char* path_list = paths
    cdef const char* new_prefix = prefix
    cdef Segment new_header = Segment(first_chunks, len(first_chunks))
    cdef Segment ranges = Segment(open_ranges, len(open_ranges))
    cdef bint has_discarded = False
    cdef int error
    with nogil:
        pthread_mutex_lock(&writing)
        error = rename_all(path_list)
        if not error:
            has_discarded = discard_saved_entries(until)
            entries.add_to_oldest("open_ranges", ranges)
        snprintf(trace_prefix, PREFIX_BYTES, "%s", new_prefix)
        header = new_header
        saved_at = steady()
        pthread_mutex_unlock(&writing)
    header_owner = first_chunks
    if error:
        raise OSError(error, os.strerror(error))
    return has_discarded


def set_compilations(bytes encoded not None):
    """Replace what the entries are told of compiled code. It never waits for the journal's disk."""
    global compilations_owner
    if is_kept():
        entries.set_compilations(Segment(encoded, len(encoded)))
        compilations_owner = encoded


def end(bint keeps_unsaved):
    """Write no more. What has been written stays until its batch is saved."""
    if is_kept():
        with nogil:
            pthread_mutex_lock(&writing)
            atomic_set(&owner, 0)
            if keeps_unsaved:
                write_entries()
            pthread_mutex_unlock(&writing)
        entries.unfollow()
