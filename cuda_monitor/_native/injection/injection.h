/* The library that the CUDA driver loads into each process that `cuda-monitor run` starts.
 *
 * It copies CUPTI's records into files, which `cli/spool` turns into traces. It needs no Python.
 * `run` gives it all that depends on CUPTI's version, in a plan. */
#ifndef INJECTION_H
#define INJECTION_H

#define _GNU_SOURCE 1
#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>
#include <cupti_version.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define MS INT64_C(1000000)
#define TICK_NS (100 * MS)
#define GPU_PATIENCE_NS (2000 * MS) /* How long launched work gets to finish when recording ends. */

/* These call a function of a library that is not linked. The name may itself be a macro. */
#define QUOTED(name) #name
#define CALL(library, missing, function, ...)                 \
    ({                                                        \
        static __typeof__(&function) _Atomic found;           \
        if (!found) found = dlsym(library, QUOTED(function)); \
        found ? found(__VA_ARGS__) : missing;                 \
    })
#define CUPTI(...) CALL(libcupti, CUPTI_ERROR_NOT_SUPPORTED, __VA_ARGS__)
#define DRIVER(...) CALL(libcuda, CUDA_ERROR_NOT_SUPPORTED, __VA_ARGS__)

enum { KINDS = 128, CALLS = 2048, MOST_FIELDS = 4 };

/* An agent's functions, as `recording/session/inherited.py` lists them. */
typedef struct {
    CUpti_CallbackFunc callback;
    void *user_data;
    CUpti_BuffersCallbackRequestFunc lend_buffer;
    CUpti_BuffersCallbackCompleteFunc take_buffer_back;
    void (*adopt_buffer)(void *user_data, uint8_t *data, size_t size, const uint8_t *is_taken,
                         size_t count);
    void (*note_name)(uint32_t correlation, const char *name);
} Successor;

/* entry.c */

/* `QUIETLY` is for standing in, where a failure is told to nobody. */
typedef enum { AT_INITIALISATION, AT_NVTX, QUIETLY } Occasion;
bool has_plan(void);
bool record_process(Occasion);

/* plan.c */

typedef struct {
    const char *path, *folder, *cupti, *refusal;
    int64_t boot_time, not_before, duration, waits_for_profiler, has_stacks, origin_field;
    int64_t nvtx_start_kind, most_spooled_bytes, is_armed, may_hand_over;
} Plan;

/* The offsets that matter in one kind of records. An offset of 0 ends a list. */
typedef struct {
    uint32_t size, correlation, strings[MOST_FIELDS], times[MOST_FIELDS];
} RecordShape;

extern Plan plan;
bool plan_load(void);
bool plan_is_abandoned(void);
const char *plan_next(const char *key, const char *previous);
bool plan_has_quirk(const char *name, uint32_t version);
RecordShape plan_shape(uint32_t kind, uint32_t size);

/* system.c */

uint64_t now(void);
void nap(int64_t nanoseconds);
bool wait_for(sem_t *, int64_t nanoseconds);
bool start_thread(void *(*task)(void *), void *argument);
bool is_main_thread(void);
void *reserve(size_t size);
sigset_t hold_write_signals(void);
void discard_write_signals(sigset_t before);

/* tracing.c */

typedef struct {
    bool disable_deadlock, flush_race, graph_buffer_reuse, stale_names;
} Quirks;

extern void *libcuda, *libcupti;
extern Quirks quirks;
extern RecordShape shapes[KINDS];
extern _Atomic int64_t tracing_began;
extern atomic_bool has_stopped; /* No more is recorded, but launched work may still finish. */
extern atomic_bool is_over;     /* The library does nothing any more. */
extern bool is_enabled[KINDS];
bool open_cupti(void);
bool attach_cupti(void);
void begin_tracing(void);
void end_tracing(void);
void flush_cupti(bool is_urgent);
bool has_our_clock(void);
void spool_cupti_facts(void);

/* calls.c */

extern CUpti_SubscriberHandle subscriber;
extern atomic_bool is_noting_names;
bool subscribe(void);
void hear_calls(void);
void pause_launches(int64_t patience_ns);
void resume_launches(void);
extern atomic_bool launches_have_overlapped;
const char *launched_name(uint32_t correlation);
void spool_call_layout(void);
void spool_calls(void);

/* buffers.c */

void lend_buffer(uint8_t **data, size_t *size, size_t *most_records);
void take_buffer_back(CUcontext, uint32_t stream, uint8_t *data, size_t size, size_t filled);
extern atomic_size_t buffers_returned;
void unlock_buffers(void);
void close_buffers(void);
void give_buffers_to(const Successor *);
bool has_unfinished_work(void);
void spool_records(bool is_ending);

/* spool.c */

extern atomic_size_t dropped_records;
bool spool_create(void);
void spool_add(const char *name, const void *data, size_t size, size_t records);
void spool_print(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool spool_commit(bool is_ending);
bool spool_is_gone(void);
size_t spool_wanted_from(void);
bool spool_is_neglected(void);
void spool_restart(size_t number);
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* writer.c */

extern pid_t recorded_process;
bool start_recording(bool spools_failure);
void end_for_successor(const Successor *);
void save_now(int64_t gpu_patience_ns, bool is_last);

/* interning.c */

/* Each entry is a 32-bit size and that many bytes, padded to 4. Its id is the offset of those. */
typedef struct {
    uint32_t used, count, capacity, slot_count, *slots;
    char *entries;
} InternTable;

uint32_t intern(InternTable *, const void *data, uint32_t size);
void intern_clear(InternTable *);

/* stacks.c */

uint32_t current_stack(void);
size_t spool_stacks(size_t from);

/* imports.c */

typedef struct {
    const char *name;
    void *target;
} Redirection;

void redirect_calls(const Redirection *);

/* endings.c */

void redirect_endings(void);
void guard_endings(void);

/* handover.c */

extern atomic_bool is_standing_in;
extern const Successor *_Atomic successor; /* The agent, once it has taken over. */
void follow_marker(const CUpti_ActivityMarker2 *, size_t size);

/* python.c */

bool is_left_to_python(bool is_nvtx);

/* python_exit.c */

/* As in `cli/agent/_termination.pyx`. An abrupt exit is by `_exit`. */
typedef enum { EXIT, ABRUPT_EXIT, EXEC, FAILED_EXEC } Ending;

void guard_python_exit(void);
bool has_agent(void);
void tell_agent(Ending);

#endif
