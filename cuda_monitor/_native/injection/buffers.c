/* Lends CUPTI its buffers, and copies their records into the spool, with strings for pointers.
 *
 * CUPTI keeps a buffer until all its work has finished, which on a busy GPU can take any time. But
 * each flush writes the times of finished work into it, so those records are copied out early. */
#include "injection.h"

enum { BUFFER_BYTES = 512 << 10, MOST_BUFFERS = 512, ALIGNMENT = 8 };
#define UNFINISHED 0x80000000u /* A record's kind has this bit until its work has finished. */
/* CUPTI can return a buffer that a thread which lost its core is about to write to. So it is read
 * only a moment later, and then rests before it is lent again. */
#define SETTLING_NS (TICK_NS / 2)
#define REST_NS (250 * MS)
#define LONG_HELD_NS (2 * TICK_NS)

typedef enum { IDLE, LENT, RETURNED, GIVEN_AWAY } BufferState;
typedef enum { UNSEEN, SEEN_FINISHED, COPIED } Progress;

typedef struct {
    _Atomic BufferState state;
    _Atomic uint64_t since;
    atomic_size_t filled; /* No record that is wanted lies beyond this. */
    uint8_t *data;
    uint8_t *progress; /* For the record at each aligned offset. Only the writing thread uses it. */
    bool has_progress;
} Buffer;

atomic_size_t buffers_returned;
static Buffer buffers[MOST_BUFFERS];
static pthread_mutex_t lending = PTHREAD_MUTEX_INITIALIZER;
static InternTable strings = {.capacity = 16 << 20};

static uint8_t *lend_own_buffer(void) {
    uint64_t time = now();
    for (Buffer *buffer = buffers; buffer < buffers + MOST_BUFFERS; buffer++) {
        if (buffer->state != IDLE || buffer->since + REST_NS > time) continue;
        if (!buffer->data && !(buffer->data = reserve(BUFFER_BYTES + BUFFER_BYTES / ALIGNMENT)))
            break;
        buffer->progress = buffer->data + BUFFER_BYTES;
        buffer->since = time;
        buffer->filled = BUFFER_BYTES;
        buffer->state = LENT;
        return buffer->data;
    }
    return NULL;
}

/* Given no buffer, CUPTI drops records and counts them. */
void lend_buffer(uint8_t **data, size_t *size, size_t *most_records) {
    *data = NULL;
    *size = *most_records = 0;
    pthread_mutex_lock(&lending);
    const Successor *agent = successor;
    if (!agent && !has_stopped && !is_over && (*data = lend_own_buffer())) *size = BUFFER_BYTES;
    pthread_mutex_unlock(&lending);
    if (agent) agent->lend_buffer(data, size, most_records);
}

void take_buffer_back(CUcontext context, uint32_t stream, uint8_t *data, size_t size,
                      size_t filled) {
    Buffer *buffer = buffers;
    pthread_mutex_lock(&lending);
    while (buffer < buffers + MOST_BUFFERS && (buffer->state != LENT || buffer->data != data))
        buffer++;
    if (buffer < buffers + MOST_BUFFERS) {
        if (filled < buffer->filled) buffer->filled = filled;
        buffer->since = now();
        buffer->state = RETURNED;
        buffers_returned++;
    }
    const Successor *agent = successor;
    pthread_mutex_unlock(&lending);
    if (agent) agent->take_buffer_back(context, stream, data, size, filled);
}

/* In a forked child, the thread that held the lock is gone. */
void unlock_buffers(void) { pthread_mutex_init(&lending, NULL); }

/* The shape of the record at an offset, or null if there is no whole record of a known kind. */
static const RecordShape *shape_at(const Buffer *buffer, size_t at, size_t end, uint32_t *word) {
    *word = at < end ? atomic_load((_Atomic uint32_t *)(buffer->data + at)) : 0;
    uint32_t kind = *word & ~UNFINISHED;
    bool is_whole = kind && kind < KINDS && shapes[kind].size && at + shapes[kind].size <= end;
    return is_whole ? &shapes[kind] : NULL;
}

/* Records that are made from now on are not wanted. */
void close_buffers(void) {
    has_stopped = true;
    for (Buffer *buffer = buffers; buffer < buffers + MOST_BUFFERS; buffer++) {
        size_t at = 0;
        uint32_t word;
        if (buffer->state != LENT) continue;
        for (const RecordShape *shape; (shape = shape_at(buffer, at, buffer->filled, &word));)
            at += shape->size;
        buffer->filled = at;
    }
}

static Buffer *oldest_lent_buffer(void) {
    Buffer *oldest = NULL;
    for (Buffer *buffer = buffers; buffer < buffers + MOST_BUFFERS; buffer++)
        if (buffer->state == LENT && (!oldest || buffer->since < oldest->since)) oldest = buffer;
    return oldest;
}

/* From now on, all of CUPTI's calls go to the agent. It learns which records have been spooled,
 * and the names that were noted for them. */
void give_buffers_to(const Successor *agent) {
    pthread_mutex_lock(&lending);
    for (Buffer *buffer; (buffer = oldest_lent_buffer()); buffer->state = GIVEN_AWAY) {
        const RecordShape *shape;
        size_t count = 0;
        uint32_t word;
        for (size_t at = 0; (shape = shape_at(buffer, at, buffer->filled, &word));
             at += shape->size) {
            buffer->progress[count++] = buffer->progress[at / ALIGNMENT] == COPIED;
            uint32_t id = *(uint32_t *)(buffer->data + at + shape->correlation);
            const char *name = shape->correlation ? launched_name(id) : NULL;
            if (name) agent->note_name(id, name);
        }
        agent->adopt_buffer(agent->user_data, buffer->data, BUFFER_BYTES, buffer->progress, count);
    }
    successor = agent;
    pthread_mutex_unlock(&lending);
}

bool has_unfinished_work(void) {
    for (Buffer *buffer = buffers; buffer < buffers + MOST_BUFFERS; buffer++) {
        const RecordShape *shape;
        uint32_t word;
        if (buffer->state != LENT) continue;
        for (size_t at = 0; (shape = shape_at(buffer, at, buffer->filled, &word));
             at += shape->size)
            if (word & UNFINISHED && buffer->progress[at / ALIGNMENT] != COPIED) return true;
    }
    return false;
}

typedef struct {
    const char *text;
    uint64_t id;
} KnownString;

/* Puts an id in the place of each pointer. A name's address is trusted for one buffer only. */
static void replace_strings(uint8_t *record, const RecordShape *shape, KnownString known[256]) {
    for (const uint32_t *offset = shape->strings; *offset; offset++) {
        const char *text = NULL;
        if (shape->correlation) text = launched_name(*(uint32_t *)(record + shape->correlation));
        if (!text) memcpy(&text, record + *offset, sizeof text);
        KnownString *entry = &known[(uintptr_t)text * 0x9E3779B97F4A7C15 >> 56];
        if (entry->text != text) {
            *entry = (KnownString){text, text ? intern(&strings, text, strlen(text)) : 0};
            if (text && !entry->id) note("some names are missing, as they were too long");
        }
        memcpy(record + *offset, &entry->id, sizeof entry->id);
    }
}

/* Unless `takes_all`, a record is taken only if it was finished at the last look too. */
static void spool_buffer(Buffer *buffer, bool is_returned, bool takes_all) {
    static _Alignas(ALIGNMENT) uint8_t copies[BUFFER_BYTES];
    KnownString known[256] = {};
    size_t at = 0, end = buffer->filled, used = 0, count = 0;
    const RecordShape *shape;
    uint32_t word;
    buffer->has_progress |= !is_returned;
    for (; (shape = shape_at(buffer, at, end, &word)); at += shape->size) {
        if (buffer->has_progress) {
            uint8_t *progress = &buffer->progress[at / ALIGNMENT];
            if (*progress == COPIED || (word & UNFINISHED && !takes_all)) continue;
            *progress = takes_all ? COPIED : *progress + 1;
            if (*progress != COPIED) continue;
        }
        uint8_t *record = memcpy(copies + used, buffer->data + at, shape->size);
        if (word & UNFINISHED) { /* CUPTI keeps notes of its own in the times until then. */
            *(uint32_t *)record = word & ~UNFINISHED;
            for (const uint32_t *offset = shape->times; *offset; offset++)
                memset(record + *offset, 0, sizeof(uint64_t));
        }
        if (is_standing_in && word == CUPTI_ACTIVITY_KIND_MARKER)
            follow_marker((CUpti_ActivityMarker2 *)record, shape->size);
        replace_strings(record, shape, known);
        used += shape->size;
        count++;
    }
    if (is_returned && at != end) spool_print("unknown", "1");
    if (!count) return;
    spool_add("strings", strings.entries, strings.used, 0);
    spool_add("records", copies, used, count);
    intern_clear(&strings);
}

/* At an ending, unfinished work is spooled too, without times. */
void spool_records(bool is_ending) {
    uint64_t time = now();
    for (Buffer *buffer = buffers; buffer < buffers + MOST_BUFFERS; buffer++) {
        BufferState state = buffer->state;
        if (state == LENT && (is_ending || buffer->since + LONG_HELD_NS < time)) {
            spool_buffer(buffer, false, is_ending);
        } else if (state == RETURNED && (is_ending || buffer->since + SETTLING_NS < time)) {
            spool_buffer(buffer, true, true);
            if (buffer->has_progress) memset(buffer->progress, UNSEEN, BUFFER_BYTES / ALIGNMENT);
            buffer->has_progress = false;
            /* Until CUPTI has cleared it, a buffer that is lent again must not show old records. */
            memset(buffer->data, 0, buffer->filled);
            buffer->state = IDLE;
        }
    }
}
