/* Buffers: asked for, filled, closed and delivered. The caller holds the lock, but for the hooks.
 */
#include "standin.h"

#include <signal.h>

#define UNFINISHED 0x80000000u

typedef struct Running {
    struct Running *next;
    Event event;
    uint64_t thread;
    uint8_t *record;
} Running;

typedef struct Buffer {
    struct Buffer *next;
    Client *client;
    pthread_t owner;
    uint8_t *data;
    size_t size, used;
    bool closed;
    Running *running;
    Layout *layouts; /* A capture's own, or null for the client's. */
} Buffer;

static Buffer *buffers;
static uint8_t *last_handed_back;
static pid_t worker_process;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static void hand_back(Buffer *buffer) {
    Client *client = buffer->client;
    last_handed_back = buffer->data;
    if (client == CLASSIC) {
        ((CUpti_BuffersCallbackCompleteFunc)client->complete)(NULL, 0, buffer->data, buffer->size,
                                                              buffer->used);
        return;
    }
    CUpti_ActivityRecordLayout layouts[KINDS], *by_kind[KINDS] = {0};
    for (size_t kind = 0; kind < KINDS; kind++) {
        Layout *layout = &(buffer->layouts ? buffer->layouts : client->layouts)[kind];
        if (!layout->size) continue;
        /* On the heap and freed below, as layouts are valid only during the callback. */
        void *entries =
            memcpy(malloc(sizeof layout->entries), layout->entries, sizeof layout->entries);
        layouts[kind] =
            (CUpti_ActivityRecordLayout){sizeof *layouts, entries, layout->count, layout->size};
        by_kind[kind] = &layouts[kind];
    }
    CUpti_BufferCallbackCompleteInfo info = {sizeof info, buffer->owner, by_kind, KINDS};
    ((CUpti_BuffersCallbackCompleteFunc_v2)client->complete)(buffer->data, buffer->size,
                                                             buffer->used, &info);
    for (size_t kind = 0; kind < KINDS; kind++)
        if (by_kind[kind]) free(by_kind[kind]->pEntries);
}

/* Finish the records whose time has come. Forced, finish the others too, without times. */
static void settle(Buffer *buffer, bool forced) {
    for (Running **link = &buffer->running, *running; (running = *link);) {
        bool due = running->event.end <= now();
        if (!due && !forced) {
            link = &running->next;
            continue;
        }
        if (!due) running->event.start = running->event.end = 0;
        write_record(buffer->client, &running->event, running->thread, running->record);
        *link = running->next;
        free(running);
    }
}

static void discard(Buffer **link) {
    Buffer *buffer = *link;
    *link = buffer->next;
    for (Running *running; (running = buffer->running); free(running))
        buffer->running = running->next;
    free(buffer->layouts);
    free(buffer);
}

static void deliver(bool forced) {
    for (Buffer **link = &buffers, *buffer; (buffer = *link);) {
        settle(buffer, forced);
        if (buffer->closed && !buffer->running) {
            hand_back(buffer);
            discard(link);
        } else {
            link = &buffer->next;
        }
    }
}

static void *work(void *unused) {
    LOCKED;
    for (;;) {
        uint64_t next = read_clock(CLOCK_REALTIME) + 10000000;
        pthread_cond_timedwait(&wake, &lock,
                               &(struct timespec){next / 1000000000, next % 1000000000});
        deliver(false);
    }
    return NULL;
}

static void start_worker(void) {
    pthread_t worker;
    sigset_t all, before;
    worker_process = getpid();
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&worker, NULL, work, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_setname_np(worker, "stand-in");
}

static bool is_per_thread(const Client *client) {
    return client != CLASSIC || client->attributes[CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER];
}

/* This thread's buffer with room for `size` bytes, or null if the client declines to give one. */
static Buffer *with_room(Client *client, size_t size) {
    Buffer **link = &buffers, *buffer, fresh = {.client = client, .owner = pthread_self()};
    size_t most;
    for (; (buffer = *link); link = &buffer->next) {
        if (buffer->client != client || buffer->closed) continue;
        if (is_per_thread(client) && buffer->owner != fresh.owner) continue;
        if (size <= buffer->size - buffer->used) return buffer;
        buffer->closed = true;
        pthread_cond_signal(&wake);
    }
    if (!client->request) return NULL;
    if (worker_process != getpid()) start_worker();
    if (client == CLASSIC) {
        ((CUpti_BuffersCallbackRequestFunc)client->request)(&fresh.data, &fresh.size, &most);
    } else {
        CUpti_BufferCallbackRequestInfo info = {sizeof info};
        ((CUpti_BuffersCallbackRequestFunc_v2)client->request)(&fresh.data, &fresh.size, &most,
                                                               &info);
    }
    if (!fresh.data || fresh.size < size) return NULL;
    memset(fresh.data, 0, fresh.size);
    return *link = memcpy(malloc(sizeof fresh), &fresh, sizeof fresh);
}

void emit(Client *client, const Event *event) {
    size_t size = record_size(client, event->kind);
    Buffer *buffer = with_room(client, size);
    if (!buffer) {
        client->dropped++;
        return;
    }
    static __thread pid_t system_id;
    if (!system_id) system_id = gettid();
    bool system = client->attributes[CUPTI_ACTIVITY_ATTR_THREAD_ID_TYPE];
    uint64_t thread = system ? (uint64_t)system_id : pthread_self();
    uint8_t *record = buffer->data + buffer->used;
    buffer->used += size;
    write_record(client, event, thread, record);
    if (event->running) {
        Running running = {buffer->running, *event, thread, record};
        buffer->running = memcpy(malloc(sizeof running), &running, sizeof running);
        *(uint32_t *)record |= UNFINISHED;
    }
}

void flush(bool forced) {
    for (Buffer *buffer = buffers; buffer; buffer = buffer->next) {
        settle(buffer, forced);
        buffer->closed |= is_per_thread(buffer->client) || !buffer->running;
    }
    if (forced || !standin_settings.delivers_late) deliver(forced);
}

void abandon_buffers(const Client *client) {
    for (Buffer **link = &buffers; *link;) {
        if ((*link)->client == client) discard(link);
        else link = &(*link)->next;
    }
}

/* Hook: let every running kernel end now. */
void standin_release(void) {
    LOCKED;
    for (Buffer *buffer = buffers; buffer; buffer = buffer->next)
        for (Running *running = buffer->running; running; running = running->next)
            running->event.end = now();
}

/* Hook: have the worker thread deliver these bytes, with this layout, to every client. */
void standin_deliver(const uint8_t *data, size_t size, const uint32_t *words, size_t count) {
    LOCKED;
    flush(false);
    EACH_CLIENT (client) {
        Buffer *buffer;
        /* A client may lend small buffers at first. */
        for (int i = 0; i < 10 && (buffer = with_room(client, 0)) && buffer->size < size; i++)
            buffer->closed = true;
        if (!(buffer = with_room(client, size))) continue;
        memcpy(buffer->data, data, buffer->used = size);
        buffer->closed = true;
        buffer->layouts = calloc(KINDS, sizeof(Layout));
        for (const uint32_t *word = words; word < words + count;) {
            Layout *layout = &buffer->layouts[*word++];
            layout->size = *word++;
            layout->count = *word++;
            for (size_t i = 0; i < layout->count; i++, word += 4)
                layout->entries[i] = (CUpti_ActivityFieldLayoutEntry){sizeof *layout->entries,
                                                                      word[0], word[1], word[2], 1};
        }
    }
    pthread_cond_signal(&wake);
}

/* Hook: how many buffers are closed and finished, but not yet delivered. */
size_t standin_backlog(void) {
    LOCKED;
    size_t count = 0;
    for (Buffer *buffer = buffers; buffer; buffer = buffer->next)
        count += buffer->closed && !buffer->running;
    return count;
}

/* Hook: write to the buffer that was handed back last, as a thread that lost its core may. */
void standin_write_late(void) {
    LOCKED;
    memset(last_handed_back, 0xFF, 256);
}
