/* The floor: a CUPTI client that counts kernel records and does nothing else.
 *
 * The *_FIELDS macros, lists of field ids, come from the compiler's command line.
 * Every function returns NULL, or the text of the call that failed. */
#include <cupti_activity.h>
#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>
#include <cupti_version.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BUFFER_BYTES (1 << 20)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define CALL(function, ...) ((__typeof__(&function))dlsym(library, #function))(__VA_ARGS__)
#define CHECK(function, ...)                                                      \
    do {                                                                          \
        CUptiResult result = CALL(function, __VA_ARGS__);                         \
        if (result != CUPTI_SUCCESS) {                                            \
            snprintf(error, sizeof error, #function " failed with %d", result);   \
            return error;                                                         \
        }                                                                         \
    } while (0)

static int kernel_fields[] = {KERNEL_FIELDS}, memcpy_fields[] = {MEMCPY_FIELDS};
static int memset_fields[] = {MEMSET_FIELDS}, api_fields[] = {API_FIELDS};
static int graph_fields[] = {GRAPH_TRACE_FIELDS};
static const struct {
    CUpti_ActivityKind kind;
    int *fields;
    size_t count;
} kinds[] = {
    {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kernel_fields, COUNT(kernel_fields)},
    {CUPTI_ACTIVITY_KIND_MEMCPY, memcpy_fields, COUNT(memcpy_fields)},
    {CUPTI_ACTIVITY_KIND_MEMSET, memset_fields, COUNT(memset_fields)},
    {CUPTI_ACTIVITY_KIND_RUNTIME, api_fields, COUNT(api_fields)},
    {CUPTI_ACTIVITY_KIND_GRAPH_TRACE, graph_fields, COUNT(graph_fields)},
};

static void *library;
static CUpti_SubscriberHandle subscriber; /* NULL with classic records */
static __typeof__(&cuptiActivityGetNextRecord) next_record;
static uint32_t version;
static int enabled[COUNT(kinds)];
static char error[128];
static atomic_long kernels;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *spare; /* free buffers, linked through their first bytes */

static void request(uint8_t **buffer, size_t *size, size_t *max_records) {
    pthread_mutex_lock(&lock);
    void *taken = spare;
    if (taken) spare = *(void **)taken;
    pthread_mutex_unlock(&lock);
    *buffer = taken ? taken : malloc(BUFFER_BYTES);
    *size = BUFFER_BYTES;
    *max_records = 0;
}

static void recycle(uint8_t *buffer, long counted) {
    kernels += counted;
    pthread_mutex_lock(&lock);
    *(void **)buffer = spare;
    spare = buffer;
    pthread_mutex_unlock(&lock);
}

static void complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                     size_t valid) {
    long counted = 0;
    CUpti_Activity *record = NULL;
    while (valid && next_record(buffer, valid, &record) == CUPTI_SUCCESS)
        counted += record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    recycle(buffer, counted);
}

static void request_v2(uint8_t **buffer, size_t *size, size_t *max_records,
                       CUpti_BufferCallbackRequestInfo *info) {
    request(buffer, size, max_records);
}

static void complete_v2(uint8_t *buffer, size_t size, size_t valid,
                        CUpti_BufferCallbackCompleteInfo *info) {
    long counted = 0;
    for (size_t offset = 0; offset < valid;) {
        uint32_t kind;
        memcpy(&kind, buffer + offset, sizeof kind);
        if (kind >= info->numRecordLayouts) break;
        const CUpti_ActivityRecordLayout *layout = info->ppRecordLayouts[kind];
        if (!layout || !layout->recordSize) break;
        counted += kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
        offset += layout->recordSize;
    }
    recycle(buffer, counted);
}

static void ignore(void *user, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
}

const char *sink_attach(const char *path, int v2) {
    if (!(library = dlopen(path, RTLD_NOW))) return dlerror();
    CHECK(cuptiGetVersion, &version);
    if (!v2) {
        next_record = dlsym(library, "cuptiActivityGetNextRecord");
        CHECK(cuptiActivityRegisterCallbacks, request, complete);
        return NULL;
    }
    char rival[CUPTI_OLD_SUBSCRIBER_NAME_MIN_LEN];
    CUpti_SubscriberParams params = {CUpti_SubscriberParams_STRUCT_SIZE, "floor", rival,
                                     sizeof rival};
    uint8_t on = 1;
    size_t size = sizeof on;
    CHECK(cuptiSubscribe_v2, &subscriber, ignore, NULL, &params);
    CHECK(cuptiActivitySetAttribute_v2, subscriber, CUPTI_ACTIVITY_ATTR_USER_DEFINED_RECORDS, &size,
          &on);
    CHECK(cuptiActivityRegisterCallbacks_v2, subscriber, request_v2, complete_v2);
    return NULL;
}

static void keep_only_launch_calls(void) {
    for (CUpti_CallbackId id = 1; id < CUPTI_RUNTIME_TRACE_CBID_SIZE; id++) {
        const char *name = NULL;
        CALL(cuptiGetCallbackName, CUPTI_CB_DOMAIN_RUNTIME_API, id, &name);
        if (!name || strstr(name, "Launch")) continue;
        if (subscriber)
            CALL(cuptiActivityEnableRuntimeApi_v2, subscriber, id, 0);
        else
            CALL(cuptiActivityEnableRuntimeApi, id, 0);
    }
}

/* The least that tells who launched a kernel, or its present name: a callback that does nothing. */
const char *sink_hear_launches(void) {
    CUpti_SubscriberHandle listener = subscriber;
    if (!listener) CHECK(cuptiSubscribe, &listener, ignore, NULL);
    CHECK(cuptiEnableCallback, 1, listener, CUPTI_CB_DOMAIN_DRIVER_API,
          CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
    return NULL;
}

const char *sink_start(int launches, int graphs) {
    kernels = 0;
    for (size_t i = 0; i < COUNT(kinds); i++) {
        enabled[i] = kinds[i].kind == CUPTI_ACTIVITY_KIND_RUNTIME       ? launches
                     : kinds[i].kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE ? graphs
                                                                        : 1;
        if (!enabled[i]) continue;
        CUpti_ActivityConfig config = {
            version < 130400 ? CUPTI_ACTIVITY_STRUCT_SIZE(CUpti_ActivityConfig, fieldSelection)
                             : CUpti_ActivityConfig_STRUCT_SIZE,
            {sizeof config.fieldSelection, kinds[i].count, kinds[i].fields},
        };
        if (subscriber)
            CHECK(cuptiActivityEnable_v2, subscriber, kinds[i].kind, &config);
        else
            CHECK(cuptiActivityEnable, kinds[i].kind);
    }
    if (launches) keep_only_launch_calls();
    return NULL;
}

const char *sink_stop(long *counted) {
    CHECK(cuptiActivityFlushAll, 0);
    for (size_t i = 0; i < COUNT(kinds); i++) {
        if (!enabled[i]) continue;
        if (subscriber)
            CHECK(cuptiActivityDisable_v2, subscriber, kinds[i].kind, NULL);
        else
            CHECK(cuptiActivityDisable, kinds[i].kind);
    }
    CHECK(cuptiActivityFlushAll, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    *counted = kernels;
    return NULL;
}
