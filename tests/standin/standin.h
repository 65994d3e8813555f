/* A stand-in for libcupti. It imitates what a GPU showed, and proves nothing about CUPTI. */
#ifndef STANDIN_H
#define STANDIN_H

#define _GNU_SOURCE
#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>
#include <cupti_version.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { CLIENTS = 16, KINDS = 128, FIELDS = 64, ATTRIBUTES = 64, CALLS = 2048, DEPTH = 16 };
#define NEVER UINT64_MAX
#define KIND(name) CUPTI_ACTIVITY_KIND_##name

typedef struct {
    size_t size, count;
    CUpti_ActivityFieldLayoutEntry entries[FIELDS];
} Layout;

/* A subscriber, or the process's one classic client. */
typedef struct {
    bool subscribed, shared;
    char name[CUPTI_SUBSCRIBER_NAME_MAX_LEN];
    CUpti_CallbackFunc callback;
    void *userdata;
    bool callbacks[CUPTI_CB_DOMAIN_SIZE][CALLS];
    void *request, *complete;
    bool enabled[KINDS], muted[2][CALLS];
    Layout layouts[KINDS];
    uint64_t attributes[ATTRIBUTES];
    uint64_t external_ids[CUPTI_EXTERNAL_CORRELATION_KIND_SIZE][DEPTH];
    size_t external_depth[CUPTI_EXTERNAL_CORRELATION_KIND_SIZE];
    size_t dropped;
} Client;

/* A record before it has a layout. */
typedef struct {
    CUpti_ActivityKind kind;
    uint64_t start, end, correlation, bytes, id, local_total;
    uint32_t device, stream, graph, grid, block, flags, cbid, copy_kind;
    const char *name;
    bool running; /* Unfinished until the clock reaches `end`. */
} Event;

/* What the tests can change. */
typedef struct {
    uint64_t version, next_correlation, newest_field, ignores_new_fields, delivers_late;
    uint64_t flush_period, is_wsl;
    uint64_t straddlers; /* Launches that were under way when kernels were enabled. */
} Settings;

/* One lock guards everything, and is held during buffer callbacks, as CUPTI's may be. */
extern pthread_mutex_t lock;
extern Client clients[CLIENTS];
extern Settings standin_settings;
extern uint64_t gpu_clock; /* When the work that has been queued will have ended. */
extern bool graph_mode_is_stuck;
extern int standin_lingering; /* Threads in the middle of a slow driver call. */
#define CLASSIC (&clients[0])
#define EACH_CLIENT(client) for (Client *client = clients; client < clients + CLIENTS; client++)

static inline void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)

/* records.c */
extern uint64_t (*classic_clock)(void);
uint64_t read_clock(clockid_t);
uint64_t now(void); /* By the clock that CUPTI has been given. */
size_t classic_size(uint32_t kind);
CUptiResult select_fields(Layout *, uint32_t kind, const CUpti_ActivityFieldSelection *);
size_t record_size(const Client *, uint32_t kind);
void write_record(const Client *, const Event *, uint64_t thread, uint8_t *record);

/* buffers.c */
void emit(Client *, const Event *);
void flush(bool forced);
void abandon_buffers(const Client *);

#endif
