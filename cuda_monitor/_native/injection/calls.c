/* The subscriber callback: it logs calls, which costs less than CUPTI's own records of them. */
#include "injection.h"

enum { LOGGED = 1, GPU_WORK = 2, KERNEL_LAUNCH = 4, INSTANTIATION = 8 };
enum { MOST_CALLS_A_TICK = 1 << 19, RECENT_LAUNCHES = 1 << 19 };
#define POLL_NS (MS / 20)

typedef struct {
    uint32_t kind, cbid;
    uint64_t start, end;
    uint32_t thread, correlation, stack, result;
} LoggedCall;

CUpti_SubscriberHandle subscriber;
static uint8_t roles[2][CALLS]; /* The driver's calls, then the runtime's. */
static __thread struct {
    uint32_t id, runtime_call, stack, depth;
} this_thread;

/* One log is filled while the other is written out. The lock guards the noted names too. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LoggedCall logs[2][MOST_CALLS_A_TICK];
static size_t current_log, logged;

atomic_bool is_noting_names;
static InternTable names = {.capacity = 32 << 20};
static _Atomic uint64_t recent_names[RECENT_LAUNCHES]; /* A correlation id, then a name's id. */

static bool has_barrier;
static atomic_int launches_inside;
static _Atomic uint64_t paused_until; /* A pause ends by itself, should its owner be stuck. */
atomic_bool launches_have_overlapped;

static pid_t thread_id(void) {
    if (!this_thread.id) this_thread.id = syscall(SYS_gettid);
    return this_thread.id;
}

void pause_launches(int64_t patience_ns) {
    uint64_t deadline = now() + patience_ns;
    paused_until = deadline + 500 * MS;
    while (launches_inside && now() < deadline) nap(POLL_NS);
}

void resume_launches(void) { paused_until = 0; }

static void pass_barrier(bool is_entry) {
    if (!is_entry) {
        if (this_thread.depth && !--this_thread.depth) launches_inside--;
    } else if (!this_thread.depth++) {
        for (;;) {
            if (launches_inside++) launches_have_overlapped = true;
            if (!paused_until || now() > paused_until) return;
            launches_inside--;
            nap(POLL_NS);
        }
    }
}

/* The remedy for `STALE_NAMES`: a launch has the right name, where its record may not. */
static void note_name(const CUpti_CallbackData *call) {
    if (!call->symbolName) return;
    pthread_mutex_lock(&lock);
    uint32_t id = intern(&names, call->symbolName, strlen(call->symbolName) + 1);
    pthread_mutex_unlock(&lock);
    recent_names[call->correlationId % RECENT_LAUNCHES] = (uint64_t)call->correlationId << 32 | id;
}

const char *launched_name(uint32_t correlation) {
    uint64_t entry = is_noting_names ? recent_names[correlation % RECENT_LAUNCHES] : 0;
    return entry >> 32 == correlation && (uint32_t)entry ? names.entries + (uint32_t)entry : NULL;
}

static void append(const LoggedCall *call) {
    pthread_mutex_lock(&lock);
    if (logged < MOST_CALLS_A_TICK) logs[current_log][logged++] = *call;
    else dropped_records++;
    pthread_mutex_unlock(&lock);
}

static void log_call(bool is_runtime, uint32_t cbid, const CUpti_CallbackData *call) {
    bool is_entry = call->callbackSite == CUPTI_API_ENTER;
    /* The driver call that a runtime call makes has the same correlation id. */
    if (is_runtime) this_thread.runtime_call = is_entry ? call->correlationId : 0;
    else if (call->correlationId && call->correlationId == this_thread.runtime_call) return;
    if (is_entry) {
        if (plan.has_stacks && tracing_began) this_thread.stack = current_stack();
        *call->correlationData = has_stopped ? 0 : now();
        return;
    }
    if (!tracing_began || !*call->correlationData) return;
    append(&(LoggedCall){
        .kind = is_runtime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER,
        .cbid = cbid,
        .start = *call->correlationData,
        .end = now(),
        .thread = thread_id(),
        .correlation = call->correlationId,
        .stack = this_thread.stack,
        .result = call->functionReturnValue ? *(const uint32_t *)call->functionReturnValue : 0,
    });
}

static void check_for_hidden_work(const CUpti_CallbackData *call) {
    cuuint64_t flags = 0;
    if (*(const CUresult *)call->functionReturnValue) return;
    DRIVER(cuGraphExecGetFlags, **(CUgraphExec *const *)call->functionParams, &flags);
    if (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH)
        note("CUPTI does not record the kernels of graphs that are launched from the device");
}

static void on_driver_call(uint32_t cbid, const CUpti_CallbackData *call) {
    bool is_entry = call->callbackSite == CUPTI_API_ENTER;
    uint8_t role = roles[false][cbid];
    if (role & GPU_WORK && has_barrier) pass_barrier(is_entry);
    if (role & KERNEL_LAUNCH && is_entry && is_noting_names) note_name(call);
    if (role & INSTANTIATION && !is_entry) check_for_hidden_work(call);
    if (cbid == CUPTI_DRIVER_TRACE_CBID_cuProfilerStart && is_entry && plan.waits_for_profiler)
        begin_tracing();
}

static void hear(uint8_t wanted_roles) {
    for (int is_runtime = 0; is_runtime < 2; is_runtime++)
        for (uint32_t cbid = 0; cbid < CALLS; cbid++)
            if (roles[is_runtime][cbid] & wanted_roles)
                CUPTI(cuptiEnableCallback, true, subscriber,
                      is_runtime ? CUPTI_CB_DOMAIN_RUNTIME_API : CUPTI_CB_DOMAIN_DRIVER_API, cbid);
}

static void on_callback(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId cbid,
                        const void *details) {
    if (successor) return successor->callback(successor->user_data, domain, cbid, details);
    if (is_over || cbid >= CALLS) return;
    if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
        if (!atomic_exchange(&is_noting_names, true)) hear(KERNEL_LAUNCH);
    } else if (domain == CUPTI_CB_DOMAIN_NVTX) {
        /* CUPTI's records do not tell a start/end range from a pushed one. */
        const uint64_t *id = ((const CUpti_NvtxData *)details)->functionReturnValue;
        if (id && tracing_began) append(&(LoggedCall){.kind = plan.nvtx_start_kind, .start = *id});
    } else {
        bool is_runtime = domain == CUPTI_CB_DOMAIN_RUNTIME_API;
        if (!is_runtime) on_driver_call(cbid, details);
        if (roles[is_runtime][cbid] & LOGGED) log_call(is_runtime, cbid, details);
    }
}

static void read_role(const char *key, bool is_runtime, uint8_t role) {
    for (const char *value = NULL; (value = plan_next(key, value));)
        roles[is_runtime][atoi(value) % CALLS] |= role;
}

void hear_calls(void) { hear(LOGGED | (has_barrier ? GPU_WORK : 0)); }

/* Turning a callback off can crash a thread, so none ever is. */
bool subscribe(void) {
    read_role("runtime_call", true, LOGGED);
    read_role("driver_call", false, LOGGED);
    read_role("gpu_work", false, GPU_WORK);
    read_role("kernel_launch", false, KERNEL_LAUNCH);
    read_role("instantiation", false, INSTANTIATION);
    has_barrier = quirks.flush_race || plan.not_before || plan.waits_for_profiler || plan.is_armed;
    if (CUPTI(cuptiSubscribe, &subscriber, on_callback, NULL)) return false;
    hear(INSTANTIATION);
    if (!plan.is_armed) hear_calls();
    for (const char *value = NULL; (value = plan_next("nvtx_start", value));)
        CUPTI(cuptiEnableCallback, true, subscriber, CUPTI_CB_DOMAIN_NVTX, atoi(value));
    if (quirks.stale_names)
        CUPTI(cuptiEnableCallback, true, subscriber, CUPTI_CB_DOMAIN_RESOURCE,
              CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING);
    return true;
}

/* In the words of `_native/decode/plan.pxd`. */
void spool_call_layout(void) {
#define FIELD(id, member) id, offsetof(LoggedCall, member), sizeof((LoggedCall){}.member), 0
#define CALL_LAYOUT(its_kind)                                                                  \
    its_kind, sizeof(LoggedCall), 8, FIELD(API_FIELD_KIND, kind), FIELD(API_FIELD_CBID, cbid), \
        FIELD(API_FIELD_START, start), FIELD(API_FIELD_END, end),                              \
        FIELD(API_FIELD_THREAD_ID, thread), FIELD(API_FIELD_CORRELATION_ID, correlation),      \
        FIELD(API_FIELD_RETURN_VALUE, result), FIELD(plan.origin_field, stack)
    uint32_t words[] = {
        CALL_LAYOUT(CUPTI_ACTIVITY_KIND_RUNTIME),
        CALL_LAYOUT(CUPTI_ACTIVITY_KIND_DRIVER),
        plan.nvtx_start_kind,
        sizeof(LoggedCall),
        1,
        FIELD(0, start),
    };
    spool_add("call_layout", words, sizeof words, 0);
}

void spool_calls(void) {
    pthread_mutex_lock(&lock);
    size_t full_log = current_log, count = logged;
    current_log = !current_log;
    logged = 0;
    pthread_mutex_unlock(&lock);
    if (count) spool_add("calls", logs[full_log], count * sizeof(LoggedCall), count);
}
