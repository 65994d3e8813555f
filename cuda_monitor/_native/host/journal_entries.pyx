"""Copies of the rows and scopes that a recording has yet to save, for `journal.pyx`.

Python changes a batch's rows as it saves them, so the journal cannot share those.
"""

from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset
from posix.unistd cimport pread

from cuda_monitor._native.buffers.memory cimport Block
from cuda_monitor._native.decode.decoder cimport ACTIVITY, WantedKind
from cuda_monitor._native.decode.plan cimport MAX_KINDS
from cuda_monitor._native.host.clock cimport now
from cuda_monitor._native.system cimport (
    atomic_get,
    atomic_set,
    pthread_mutex_lock,
    pthread_mutex_unlock,
    steady,
)


# How much of the decoder's present batch has been copied.
cdef struct Copied:
    size_t rows[MAX_KINDS]
    size_t texts
    size_t dropped
    size_t unknown


cdef Decoder decoder
cdef ScopeLog scope_log
cdef bint is_sign_of_use[MAX_KINDS]  # Nothing is written for a batch until such a table has a row.
cdef size_t taken_at

# The decoder's lock guards these, and the entries.
cdef Entry* oldest
cdef Entry* newest
cdef Entry* for_scopes  # A batch takes its scopes a moment later than its other rows.
cdef Copied copied
cdef Segment compilations  # Each entry gets these, and again whenever they have changed.
cdef size_t compilation_changes


cdef bint add_chunk(
    Segment* segment, const char* name, const void* data, size_t size
) noexcept nogil:
    """False if there is no memory for it."""
    cdef char* content = add_blank_chunk(segment, name, size)
    if content:
        memcpy(content, data, size)
    return content != NULL


cdef char* add_blank_chunk(Segment* segment, const char* name, size_t size) noexcept nogil:
    """Returns where its content goes, or null."""
    cdef char line[64]
    cdef size_t length = snprintf(line, sizeof(line), "%s %zu\n", name, size)
    cdef char* grown = <char*>realloc(segment.data, segment.size + length + size)
    if grown == NULL:
        return NULL
    memcpy(grown + segment.size, line, length)
    segment[0] = Segment(grown, segment.size + length + size)
    return grown + segment.size - size


cdef bint add_number(Segment* segment, const char* name, int64_t number) noexcept nogil:
    cdef char text[32]
    return add_chunk(segment, name, text, snprintf(text, sizeof(text), "%lld", <long long>number))


cdef void follow(Decoder source, ScopeLog scopes, signs_of_use, int64_t began) except *:
    """Begin the first entry. Neither of the two may have been taken from since `began`."""
    global decoder, scope_log, oldest, newest, for_scopes
    oldest = newest = for_scopes = <Entry*>calloc(1, sizeof(Entry))
    if oldest == NULL:
        raise MemoryError
    for table, is_sign in enumerate(signs_of_use):
        is_sign_of_use[table] = is_sign
    memset(&copied, 0, sizeof(copied))
    decoder, scope_log, oldest.began = source, scopes, began
    decoder.before_take = before_take
    scope_log.observe(note_scopes)


cdef void unfollow() noexcept:
    decoder.before_take, scope_log.observer = NULL, NULL


cdef void copy_new_rows() noexcept nogil:
    pthread_mutex_lock(&decoder.lock)
    copy_with_lock()
    pthread_mutex_unlock(&decoder.lock)


cdef void copy_with_lock() noexcept nogil:
    cdef char name[32]
    cdef size_t table
    if newest.has_failed:
        return
    copy_block("texts", &decoder.strings.text, &copied.texts)
    for table in range(decoder.table_count):
        snprintf(name, sizeof(name), "rows:%zu", table)
        if copy_block(name, &decoder.tables[table].block, &copied.rows[table]):
            newest.shows_use |= is_sign_of_use[table]
            note_absent_columns(table)
    copy_count("dropped", decoder.dropped, &copied.dropped)
    copy_count("unknown", decoder.unknown, &copied.unknown)


cdef bint copy_block(const char* name, const Block* block, size_t* done) noexcept nogil:
    """True if it had grown. Some of its new bytes may have been spilled to its file already."""
    cdef size_t size = block.spilled + block.used - done[0], in_memory = min(size, block.used)
    cdef ssize_t in_file = size - in_memory
    cdef char* content = NULL
    if size == 0:
        return False
    # Copies pile up while the journal's disk hangs, and must not outgrow the memory bound.
    if newest.unwritten.size + size <= decoder.budget.limit:
        content = add_blank_chunk(&newest.unwritten, name, size)
    if content == NULL or in_file and pread(block.file, content, in_file, done[0]) != in_file:
        newest.has_failed = True
    elif in_memory:
        memcpy(content + in_file, block.data + block.used - in_memory, in_memory)
    done[0] += size
    return True


cdef void copy_count(const char* name, size_t count, size_t* done) noexcept nogil:
    if count != done[0]:
        newest.has_failed |= not add_number(&newest.unwritten, name, count - done[0])
        done[0] = count


cdef void note_absent_columns(size_t table) noexcept nogil:
    cdef const WantedKind* wanted
    cdef char name[32]
    cdef size_t kind, i
    snprintf(name, sizeof(name), "absent:%zu", table)
    for kind in range(MAX_KINDS):
        wanted = &decoder.wanted[<int>ACTIVITY][kind]
        for i in range(wanted.column_count if wanted.table == &decoder.tables[table] else 0):
            if wanted.columns[i].absent:
                add_number(&newest.unwritten, name, wanted.columns[i].offset)


cdef void before_take(int64_t ended) noexcept nogil:
    """The decoder calls this with its lock, and then gives up its rows."""
    global newest
    copy_with_lock()
    memset(&copied, 0, sizeof(copied))
    newest.next = <Entry*>calloc(1, sizeof(Entry))
    if newest.next == NULL:
        newest.has_failed = True
        return
    newest.ended = newest.next.began = ended
    add_number(&newest.unwritten, "taken", True)
    newest = newest.next
    atomic_set(&taken_at, steady())


cdef void note_scopes(const char* name, const void* data, size_t size) noexcept nogil:
    """The scope log calls this with each thing that it adds, and with no name when it is taken."""
    global for_scopes
    pthread_mutex_lock(&decoder.lock)
    if name == NULL:
        for_scopes = newest
    elif not for_scopes.has_failed:
        for_scopes.has_failed = not add_chunk(&for_scopes.unwritten, name, data, size)
    pthread_mutex_unlock(&decoder.lock)


cdef void set_compilations(Segment content) noexcept nogil:
    """The caller keeps the bytes until its next call."""
    global compilations, compilation_changes
    pthread_mutex_lock(&decoder.lock)
    compilations = content
    compilation_changes += 1
    pthread_mutex_unlock(&decoder.lock)


cdef int64_t last_taken_at() noexcept nogil:
    """When the latest batch was taken, by the steady clock."""
    return atomic_get(&taken_at)


# Only one thread at a time may call the rest.

cdef Entry* entry_after(const Entry* entry) noexcept nogil:
    """The next entry or, for null, the oldest."""
    pthread_mutex_lock(&decoder.lock)
    cdef Entry* found = entry.next if entry else oldest
    pthread_mutex_unlock(&decoder.lock)
    return found


cdef bint take_unwritten(Entry* entry, Segment* segment) noexcept nogil:
    """Give the caller the chunks that are to be written, with their span of time, if any are."""
    pthread_mutex_lock(&decoder.lock)
    # An entry can hold the starts of ranges that are around the next one's work.
    cdef bint is_needed = entry.shows_use or entry.next and entry.next.shows_use
    cdef bint is_due = is_needed and entry.unwritten.size and not entry.has_failed
    if is_due:
        is_due = add_number(&entry.unwritten, "began", entry.began)
        is_due &= add_number(&entry.unwritten, "time", entry.ended or now())
    if is_due and entry.compilation_changes != compilation_changes:
        is_due = add_chunk(&entry.unwritten, "compilations", compilations.data, compilations.size)
        entry.compilation_changes = compilation_changes
    if is_due:
        segment[0], entry.unwritten = entry.unwritten, Segment(NULL, 0)
    pthread_mutex_unlock(&decoder.lock)
    return is_due


cdef void give_up(Entry* entry) noexcept nogil:
    """Copy no more for it. Its later chunks would be of no use without those that were lost."""
    pthread_mutex_lock(&decoder.lock)
    entry.has_failed = True
    pthread_mutex_unlock(&decoder.lock)


cdef void add_to_oldest(const char* name, Segment content) noexcept nogil:
    pthread_mutex_lock(&decoder.lock)
    add_chunk(&oldest.unwritten, name, content.data, content.size)
    pthread_mutex_unlock(&decoder.lock)


cdef Entry* remove_taken_entry(int64_t until) noexcept nogil:
    """The oldest entry if it is taken and began before a time, for the caller to free."""
    global oldest
    pthread_mutex_lock(&decoder.lock)
    cdef Entry* entry = NULL
    if oldest.ended and oldest.began < until and oldest != for_scopes:
        entry, oldest = oldest, oldest.next
    pthread_mutex_unlock(&decoder.lock)
    if entry:
        free(entry.unwritten.data)
    return entry
