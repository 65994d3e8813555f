/* Writes a process's spool: a folder of numbered segments, which `run` deletes as it reads them.
 *
 * A segment is a series of chunks, each a line "name size" and that many bytes. It gets its number
 * only once it is whole. But for `note`, only one thread at a time calls these functions. */
#include "injection.h"

#include <fcntl.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <sys/uio.h>

enum { MOST_UNREAD_SEGMENTS = 4096, SEGMENTS_FOR_ENDINGS = 16, MOST_NOTES = 16, NOTE_BYTES = 512 };

atomic_size_t dropped_records;
static char folder[PATH_MAX - 32];

static struct {
    int file;
    bool has_failed;
    bool is_bare_ending; /* It has no records, and tells what was lost, so it may pass the limits. */
    size_t bytes, records;
} draft = {.file = -1};

static size_t oldest_unread, next_number, unread_bytes, segment_bytes[MOST_UNREAD_SEGMENTS];

static pthread_mutex_t noting = PTHREAD_MUTEX_INITIALIZER;
static char notes[MOST_NOTES][NOTE_BYTES];
static atomic_size_t note_count;
static size_t spooled_notes;

static const char *path_of(const char *name, char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/%s", folder, name);
    return path;
}

static const char *segment_path(size_t number, char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/%zu", folder, number);
    return path;
}

/* The lock on the file "alive" ends with the process or at its `exec`, and no child inherits it. */
bool spool_create(void) {
    char path[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/%d-XXXXXX", plan.folder, getpid());
    if (!mkdtemp(folder)) return false;
    int file = open(path_of("alive", path), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    return file >= 0 && !fcntl(file, F_SETLK, &(struct flock){.l_type = F_WRLCK});
}

bool spool_is_gone(void) {
    return plan_is_abandoned() || (access(folder, F_OK) && errno == ENOENT);
}

/* In an armed job, `capture` locks the file "wanted" for as long as it wants records. The lock
 * begins at the number that their first segment is to have. Without one, this gives 0. */
size_t spool_wanted_from(void) {
    char path[PATH_MAX];
    struct flock lock = {.l_type = F_WRLCK};
    int file = open(path_of("wanted", path), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    bool is_locked = !fcntl(file, F_GETLK, &lock) && lock.l_type != F_UNLCK;
    close(file);
    return is_locked ? lock.l_start : 0;
}

/* Whether half a minute of segments is unread, as when `capture` has been suspended. */
bool spool_is_neglected(void) { return next_number - oldest_unread > 30000 * MS / TICK_NS; }

/* Discards the segments that are unread, as those of an earlier capture. */
void spool_restart(size_t number) {
    char path[PATH_MAX];
    while (oldest_unread < next_number) unlink(segment_path(oldest_unread++, path));
    if (draft.file >= 0) close(draft.file);
    draft = (__typeof__(draft)){.file = -1};
    oldest_unread = next_number = number;
    dropped_records = unread_bytes = spooled_notes = 0;
}

static bool has_room(size_t size) {
    char path[PATH_MAX];
    while (oldest_unread < next_number && access(segment_path(oldest_unread, path), F_OK))
        unread_bytes -= segment_bytes[oldest_unread++ % MOST_UNREAD_SEGMENTS];
    if (draft.is_bare_ending) return next_number - oldest_unread < MOST_UNREAD_SEGMENTS;
    return next_number - oldest_unread < MOST_UNREAD_SEGMENTS - SEGMENTS_FOR_ENDINGS &&
           unread_bytes + draft.bytes + size <= (size_t)plan.most_spooled_bytes;
}

/* `records` says how many are lost if the chunk cannot be written. */
void spool_add(const char *name, const void *data, size_t size, size_t records) {
    char path[PATH_MAX], line[64];
    draft.records += records;
    if (draft.has_failed || (draft.has_failed = !has_room(size))) return;
    if (draft.file < 0)
        draft.file = open(path_of("draft", path), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    struct iovec parts[] = {{line, sprintf(line, "%s %zu\n", name, size)}, {(void *)data, size}};
    draft.has_failed = writev(draft.file, parts, 2) != (ssize_t)(parts[0].iov_len + size);
    draft.bytes += size;
}

void spool_print(const char *name, const char *format, ...) {
    char text[PATH_MAX];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    spool_add(name, text, strlen(text), 0);
}

/* Has the trace's health say this, once. */
void note(const char *format, ...) {
    va_list values;
    va_start(values, format);
    pthread_mutex_lock(&noting);
    if (note_count < MOST_NOTES) {
        size_t same = 0;
        vsnprintf(notes[note_count], NOTE_BYTES, format, values);
        while (strcmp(notes[same], notes[note_count])) same++;
        if (same == note_count) note_count++;
    }
    pthread_mutex_unlock(&noting);
    va_end(values);
}

/* Ends a segment, unless there is nothing to say. False if it was lost, for lack of room. */
bool spool_commit(bool is_ending) {
    static bool was_ending;
    char from[PATH_MAX], to[PATH_MAX];
    draft.is_bare_ending = is_ending && draft.file < 0;
    size_t dropped = atomic_exchange(&dropped_records, 0), notes_now = note_count;
    for (size_t i = spooled_notes; i < notes_now; i++) spool_print("note", "%s", notes[i]);
    if (dropped) spool_print("dropped", "%zu", dropped);
    if (draft.file < 0 && !draft.has_failed && is_ending == was_ending) return true;
    spool_print("began", "%lld", (long long)tracing_began);
    spool_print(is_ending ? "ending" : "time", "%llu", (unsigned long long)now());
    if (draft.file >= 0) draft.has_failed |= close(draft.file) != 0;
    path_of("draft", from);
    bool is_written = !draft.has_failed && !rename(from, segment_path(next_number, to));
    if (is_written) {
        unread_bytes += segment_bytes[next_number++ % MOST_UNREAD_SEGMENTS] = draft.bytes;
        spooled_notes = notes_now;
        was_ending = is_ending;
    } else {
        unlink(from);
        dropped_records += dropped + draft.records;
        if (!plan.is_armed) /* A note would be repeated in every later capture. */
            note("records were dropped, as the temporary folder was full or `run` fell behind");
    }
    draft = (__typeof__(draft)){.file = -1};
    return is_written;
}
