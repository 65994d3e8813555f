/* Hooks that do what a CUDA program does, as CUPTI would see it. */
#include "standin.h"

enum { TRACEABLE = 1 }; /* In a graph's handle: it was instantiated under graph-level tracing. */

typedef struct {
    CUpti_CallbackDomain domain;
    CUpti_CallbackId id;
    const char *function;
} Call;

/* What Python asks for. With no `runtime` call it is the driver's alone, and so on. */
typedef struct {
    uint64_t kind, count, nodes, duration, running, device, stream, grid, block, bytes, copy_kind;
    uint64_t graph, null_stream; /* The parameters of a launch. A kernel's first is its function. */
    uint64_t runtime, driver, linger_us, return_us;
    /* After its first node a graph has one that CUPTI misses, or whose body it records. */
    uint64_t hidden_ns, body_turns;
    uint64_t local_total;
    const char *runtime_name, *driver_name, *name, *recorded_name;
} Work;

int standin_lingering;
uint64_t gpu_clock;
static __thread uint64_t current_correlation;
static const int no_error;

/* Subscriber callbacks run without the lock: they may call CUPTI. */
static void call_back(Call call, void *data, uint64_t *slots) {
    EACH_CLIENT (client) {
        if (!call.id || !client->callbacks[call.domain][call.id]) continue;
        CUpti_CallbackFunc callback = client->callback;
        void *userdata = client->userdata;
        if (call.function) {
            ((CUpti_CallbackData *)data)->functionName = call.function;
            ((CUpti_CallbackData *)data)->correlationData = &slots[client - clients];
        }
        pthread_mutex_unlock(&lock);
        callback(userdata, call.domain, call.id, data);
        pthread_mutex_lock(&lock);
    }
}

static void emit_to_all(const Event *event) {
    bool is_call = event->kind == KIND(RUNTIME) || event->kind == KIND(DRIVER);
    EACH_CLIENT (client) {
        bool muted = is_call && client->muted[event->kind == KIND(RUNTIME)][event->cbid];
        if (client->enabled[event->kind] && !muted) emit(client, event);
    }
}

static bool traces_graphs(void) {
    EACH_CLIENT (client)
        if (client->enabled[KIND(GRAPH_TRACE)]) return true;
    return false;
}

static void run_on_gpu(const Work *work, uint64_t correlation) {
    bool whole_graph = work->nodes && traces_graphs();
    if (whole_graph && !(work->graph & TRACEABLE)) {
        if (standin_settings.version < 130100) abort();
        return;
    }
    if (work->nodes && !whole_graph && graph_mode_is_stuck) return;
    Event event = {
        .kind = whole_graph ? KIND(GRAPH_TRACE) : work->kind,
        .correlation = correlation,
        .device = work->device,
        .stream = work->stream,
        .graph = work->nodes ? work->graph >> 1 : 0,
        .grid = work->grid,
        .block = work->block,
        .bytes = work->bytes,
        .local_total = work->local_total,
        .copy_kind = work->copy_kind,
        .name = work->recorded_name,
        .running = work->running,
    };
    uint64_t records = work->nodes && !whole_graph ? work->nodes : 1;
    for (uint64_t i = 0; i < records; i++) {
        bool skips = i && (work->hidden_ns || work->body_turns);
        event.id = work->nodes ? (uint64_t)event.graph << 32 | (i + skips) : 0;
        event.start = now();
        if (!work->running && event.start < gpu_clock) event.start = gpu_clock;
        event.end = work->duration == NEVER ? NEVER : event.start + work->duration;
        if (!work->running) gpu_clock = event.end;
        emit_to_all(&event);
        if (i == 0) gpu_clock += work->hidden_ns;
        for (uint64_t turn = 0; i == 0 && turn < work->body_turns; turn++) {
            Event body = event;
            body.name = "body";
            body.correlation = standin_settings.version < 130200 ? 0 : correlation;
            body.start = gpu_clock;
            body.end = gpu_clock += work->duration;
            emit_to_all(&body);
        }
    }
}

static void submit_one(const Work *work) {
    LOCKED;
    Call runtime = {CUPTI_CB_DOMAIN_RUNTIME_API, work->runtime, work->runtime_name};
    Call driver = {CUPTI_CB_DOMAIN_DRIVER_API, work->driver, work->driver_name};
    uint64_t slots[2][CLIENTS] = {0};
    Event call = {
        .kind = work->runtime ? KIND(RUNTIME) : KIND(DRIVER),
        .cbid = work->runtime ? work->runtime : work->driver,
        .correlation = standin_settings.next_correlation++,
        .start = now(),
    };
    CUpti_CallbackData data = {
        .callbackSite = CUPTI_API_ENTER,
        .correlationId = call.correlation,
        .context = (CUcontext)1,
        .functionParams = &work->graph,
        .functionReturnValue = (void *)&no_error,
        /* Only a kernel launch has a valid symbol. */
        .symbolName = work->name && !work->nodes ? work->name : (const char *)1,
    };
    call_back(runtime, &data, slots[0]);
    call_back(driver, &data, slots[1]);
    Work done = *work;
    if (work->linger_us) {
        standin_lingering++;
        bool was_traced = CLASSIC->enabled[work->kind];
        pthread_mutex_unlock(&lock);
        usleep(work->linger_us);
        pthread_mutex_lock(&lock);
        standin_lingering--;
        if (!was_traced && CLASSIC->enabled[work->kind]) {
            done.running = true; /* Its record never completes. */
            done.duration = NEVER;
        }
    }
    if (work->kind) run_on_gpu(&done, call.correlation);
    if (work->return_us) {
        pthread_mutex_unlock(&lock);
        usleep(work->return_us);
        pthread_mutex_lock(&lock);
    }
    data.callbackSite = CUPTI_API_EXIT;
    current_correlation = call.correlation;
    call_back(driver, &data, slots[1]);
    call_back(runtime, &data, slots[0]);
    call.end = now();
    emit_to_all(&call);
}

void standin_submit(const Work *work) {
    for (uint64_t i = 0; i < work->count; i++) submit_one(work);
}

/* For a program in C: a driver call, which launches a kernel if it has a name. */
void standin_call(uint32_t call, const char *name, const char *recorded_name, bool hangs) {
    submit_one(&(Work){.kind = name ? KIND(CONCURRENT_KERNEL) : 0, .stream = 7, .running = hangs,
                       .duration = hangs ? NEVER : 100, .driver = call, .driver_name = "",
                       .name = name, .recorded_name = recorded_name});
}

static int nested_memsets;
unsigned standin_nested_memset_us;
int standin_nested_memsets(void) { return nested_memsets; }

/* The driver's memset, as a subscriber callback makes it. */
void standin_nested_memset(size_t bytes) {
    usleep(standin_nested_memset_us);
    LOCKED;
    nested_memsets++;
    Work work = {.kind = KIND(MEMSET), .duration = 100, .stream = 7, .bytes = bytes};
    run_on_gpu(&work, current_correlation);
}

/* `call` is the NVTX callback, if it has one here. */
void standin_mark(uint32_t flags, uint32_t id, const char *name, CUpti_CallbackId call) {
    LOCKED;
    emit_to_all(
        &(Event){.kind = KIND(MARKER), .start = now(), .flags = flags, .id = id, .name = name});
    uint64_t result = id;
    CUpti_NvtxData data = {.functionParams = &name, .functionReturnValue = &result};
    call_back((Call){CUPTI_CB_DOMAIN_NVTX, call}, &data, NULL);
}

void standin_notify(CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    LOCKED;
    call_back((Call){domain, id}, &(CUpti_ResourceData){0}, NULL);
}

uint64_t standin_instantiate(bool is_conditional) {
    static uint64_t graphs;
    LOCKED;
    uint64_t handle = ++graphs << 1 | (traces_graphs() ? TRACEABLE : 0);
    CUpti_GraphData graph = {.graphExec = (CUgraphExec)handle};
    Call call = {CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHEXEC_CREATED};
    call_back(call, &(CUpti_ResourceData){.resourceDescriptor = &graph}, NULL);
    uint64_t parameters[] = {(uint64_t)&handle, is_conditional}, slots[CLIENTS] = {0};
    CUpti_CallbackData data = {.functionParams = parameters, .functionReturnValue = (void *)&no_error};
    call = (Call){CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuGraphInstantiateWithFlags,
                  "cuGraphInstantiateWithFlags"};
    call_back(call, &data, slots);
    data.callbackSite = CUPTI_API_EXIT;
    call_back(call, &data, slots);
    return handle;
}

/* A clone, which has an `original`, is first announced as a new node. */
void standin_add_node(CUgraphNode node, CUgraphNode original) {
    LOCKED;
    CUpti_GraphData graph = {.node = node, .originalNode = original};
    CUpti_ResourceData data = {.resourceDescriptor = &graph};
    call_back((Call){CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED}, &data, NULL);
    if (!original) return;
    call_back((Call){CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED}, &data, NULL);
}

void standin_update_graph(uint32_t handle, uint32_t graph) {
    LOCKED;
    uint64_t parameters[] = {handle, graph}, slots[CLIENTS] = {0};
    CUpti_CallbackData data = {.functionParams = parameters, .functionReturnValue = (void *)&no_error};
    Call call = {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate_v2,
                 "cuGraphExecUpdate_v2"};
    call_back(call, &data, slots);
    data.callbackSite = CUPTI_API_EXIT;
    call_back(call, &data, slots);
}

/* A copy that lasts as long as the process, as CUPTI's names do. */
const char *standin_keep(const char *text) { return strdup(text); }
