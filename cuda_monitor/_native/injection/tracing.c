/* Chooses libcupti, sets it up for classic records, and turns tracing on and off. */
#include "injection.h"

#include <fnmatch.h>

#define LAUNCH_PATIENCE_NS (250 * MS)
#define FLUSH_PATIENCE_NS (20 * MS)

void *libcuda, *libcupti;
Quirks quirks;
RecordShape shapes[KINDS];
_Atomic int64_t tracing_began;
atomic_bool has_stopped, is_over;
bool is_enabled[KINDS];

static char cupti_path[PATH_MAX];
static uint32_t version;
static pthread_mutex_t switching = PTHREAD_MUTEX_INITIALIZER;
static bool worker_must_rest;

static int find_loaded_copy(struct dl_phdr_info *library, size_t size, void *unused) {
    if (fnmatch("*/libcupti[.-]*", library->dlpi_name, 0)) return false;
    return snprintf(cupti_path, sizeof cupti_path, "%s", library->dlpi_name);
}

/* Only the first copy to attach works, so one that the process has comes before that of `run`. */
static void choose_and_open(void) {
    /* Without a driver, some versions of CUPTI crash in any call. */
    if (!(libcuda = dlopen("libcuda.so.1", RTLD_LAZY))) return;
    if (!dl_iterate_phdr(find_loaded_copy, NULL) && plan.cupti)
        snprintf(cupti_path, sizeof cupti_path, "%s", plan.cupti);
    /* It is global, so that a framework which is loaded later binds to it too. */
    if (*cupti_path) libcupti = dlopen(cupti_path, RTLD_LAZY | RTLD_GLOBAL);
}

bool open_cupti(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_and_open);
    return libcupti;
}

/* Old libraries have no call for this, so let them step through a buffer of such records. */
static uint32_t record_size(uint32_t kind) {
    static uint64_t words[1024];
    CUpti_Activity *record = NULL;
    for (size_t i = 0; i < COUNT(words); i++) words[i] = kind;
    for (int step = 0; step < 2; step++)
        if (CUPTI(cuptiActivityGetNextRecord, (uint8_t *)words, sizeof words, &record)) return 0;
    return (char *)record - (char *)words;
}

static CUptiResult set_flag(CUpti_ActivityAttribute attribute, uint8_t value) {
    return CUPTI(cuptiActivitySetAttribute, attribute, &(size_t){sizeof value}, &value);
}

static bool succeeds(CUptiResult result, const char *step) {
    if (result) note("CUPTI could not %s (error %d, in %s)", step, result, cupti_path);
    return !result;
}

bool attach_cupti(void) {
    if (!open_cupti()) {
        note("no libcupti could be loaded: `cuda-monitor doctor` says how to get one");
        return false;
    }
    if (!succeeds(CUPTI(cuptiGetVersion, &version), "start")) return false;
    quirks = (Quirks){
        .disable_deadlock = plan_has_quirk("DISABLE_DEADLOCK", version),
        .flush_race = plan_has_quirk("FLUSH_RACE", version),
        .graph_buffer_reuse = plan_has_quirk("GRAPH_BUFFER_REUSE", version),
        .stale_names = plan_has_quirk("STALE_NAMES", version),
    };
    for (const char *value = NULL; (value = plan_next("known_kind", value));) {
        uint32_t kind = atoi(value) % KINDS;
        shapes[kind] = plan_shape(kind, record_size(kind));
    }
    if (plan.is_armed && quirks.disable_deadlock) {
        note("%s cannot safely stop tracing: use CUPTI 13.0 Update 1 or newer", cupti_path);
        return false;
    }
    if (!subscribe()) {
        note("another tool is using CUPTI");
        return false;
    }
    /* A flush can crash a thread that is adding a record to a buffer of its own. */
    set_flag(CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER, false);
    CUPTI(cuptiSetThreadIdType, CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM);
    return (!quirks.graph_buffer_reuse ||
            succeeds(set_flag(CUPTI_ACTIVITY_ATTR_MEM_ALLOCATION_TYPE_HOST_PINNED, true),
                     "pin its buffers, without which it is not safe")) &&
           succeeds(CUPTI(cuptiActivityRegisterTimestampCallback, now), "take our clock") &&
           succeeds(CUPTI(cuptiActivityRegisterCallbacks, lend_buffer, take_buffer_back),
                    "take our buffers");
}

/* Launches pause for `LAUNCH_DURING_ENABLE`, and CUPTI's thread rests for `WORKER_DEADLOCK`. */
static void switch_kinds(bool on) {
    CUPTI(cuptiActivityFlushPeriod, INT32_MAX);
    pause_launches(LAUNCH_PATIENCE_NS);
    for (const char *value = NULL; (value = plan_next("kind", value));) {
        uint32_t kind = atoi(value) % KINDS;
        if (!on) CUPTI(cuptiActivityDisable, kind);
        is_enabled[kind] =
            on && succeeds(CUPTI(cuptiActivityEnable, kind), "enable a kind of records");
    }
    resume_launches();
    if (!worker_must_rest) CUPTI(cuptiActivityFlushPeriod, 0);
}

void begin_tracing(void) {
    pthread_mutex_lock(&switching);
    if (!tracing_began && !is_over) {
        tracing_began = now();
        switch_kinds(true);
    }
    pthread_mutex_unlock(&switching);
}

/* Where disabling could deadlock, CUPTI goes on making records, for which it gets no buffers. */
void end_tracing(void) {
    pthread_mutex_lock(&switching);
    if (tracing_began && !quirks.disable_deadlock) switch_kinds(false);
    pthread_mutex_unlock(&switching);
}

/* With `FLUSH_RACE`, no launch may be writing its record while a buffer is returned. CUPTI's own
 * thread returns the full ones, which is safe only until two threads have launched at once. */
static void flush_between_launches(bool is_urgent) {
    static size_t returned_before;
    if (launches_have_overlapped && !worker_must_rest) {
        worker_must_rest = true;
        CUPTI(cuptiActivityFlushPeriod, INT32_MAX);
    }
    if (is_urgent || worker_must_rest || returned_before == buffers_returned) {
        pause_launches(FLUSH_PATIENCE_NS);
        CUPTI(cuptiActivityFlushAll, 0);
        resume_launches();
    }
    returned_before = buffers_returned;
}

/* No flush is forced: that would lose the times of running work, and can crash old versions. */
void flush_cupti(bool is_urgent) {
    if (!tracing_began) return;
    pthread_mutex_lock(&switching);
    if (quirks.flush_race) flush_between_launches(is_urgent);
    else CUPTI(cuptiActivityFlushAll, 0);
    pthread_mutex_unlock(&switching);
    size_t dropped = 0;
    if (!has_stopped) CUPTI(cuptiActivityGetNumDroppedRecords, NULL, 0, &dropped);
    dropped_records += dropped;
}

/* A profiler that goes on without the subscription gives CUPTI its own clock. */
bool has_our_clock(void) {
    uint64_t before = now(), time = before;
    CUPTI(cuptiGetTimestamp, &time);
    return before - MS <= time && time <= now() + MS;
}

void spool_cupti_facts(void) {
    uint32_t sizes[KINDS];
    for (size_t kind = 0; kind < KINDS; kind++) sizes[kind] = shapes[kind].size;
    spool_add("record_sizes", sizes, sizeof sizes, 0);
    spool_print("cupti_version", "%u", version);
    spool_print("cupti_path", "%s", cupti_path);
}
