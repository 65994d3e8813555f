/* The bytes of a record, user-defined or classic. */
#include "standin.h"

#include <time.h>

static const struct {
    uint32_t kind, field, size, alignment;
} FIELD_TYPES[] = {
#include "field_types.inc"
};

size_t standin_classic_sizes[KINDS]; /* Overrides, for buffers that another library filled. */

uint64_t (*classic_clock)(void);

uint64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

uint64_t now(void) {
    EACH_CLIENT (client) {
        uint64_t clock = client->attributes[CUPTI_ACTIVITY_ATTR_TIMESTAMP_CALLBACK];
        if (clock) return ((uint64_t(*)(void))clock)();
    }
    if (classic_clock) return classic_clock();
    return read_clock(standin_settings.is_wsl ? CLOCK_MONOTONIC_RAW : CLOCK_REALTIME);
}

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

CUptiResult select_fields(Layout *result, uint32_t kind,
                          const CUpti_ActivityFieldSelection *wanted) {
    const size_t types = sizeof FIELD_TYPES / sizeof *FIELD_TYPES;
    Layout layout = {0};
    if (!wanted->numFields || wanted->numFields > FIELDS ||
        wanted->pFieldIds[0] != KERNEL_FIELD_KIND)
        return CUPTI_ERROR_INVALID_PARAMETER;
    for (size_t i = 0; i < wanted->numFields; i++) {
        uint32_t field = wanted->pFieldIds[i];
        size_t at = 0;
        while (at < types && (FIELD_TYPES[at].kind != kind || FIELD_TYPES[at].field != field)) at++;
        if (at == types || field > standin_settings.newest_field) {
            if (standin_settings.ignores_new_fields) continue;
            return CUPTI_ERROR_INVALID_PARAMETER;
        }
        CUpti_ActivityFieldLayoutEntry *entry = &layout.entries[layout.count++];
        entry->structSize = sizeof *entry;
        entry->fieldId = field;
        entry->size = FIELD_TYPES[at].size;
        entry->alignment = FIELD_TYPES[at].alignment;
        entry->offset = round_up(layout.size, entry->alignment);
        layout.size = entry->offset + entry->size;
    }
    layout.size = round_up(layout.size, 8);
    *result = layout;
    return CUPTI_SUCCESS;
}

size_t classic_size(uint32_t kind) {
    bool old = standin_settings.version < 130000;
    if (kind < KINDS && standin_classic_sizes[kind]) return standin_classic_sizes[kind];
    switch (kind) {
    case KIND(KERNEL):
    case KIND(CONCURRENT_KERNEL):
        return old ? sizeof(CUpti_ActivityKernel9) : sizeof(CUpti_ActivityKernel10);
    case KIND(MEMCPY): return old ? sizeof(CUpti_ActivityMemcpy5) : sizeof(CUpti_ActivityMemcpy6);
    case KIND(MEMCPY2): return sizeof(CUpti_ActivityMemcpyPtoP4);
    case KIND(MEMSET): return sizeof(CUpti_ActivityMemset4);
    case KIND(RUNTIME):
    case KIND(DRIVER): return sizeof(CUpti_ActivityAPI);
    case KIND(EXTERNAL_CORRELATION): return sizeof(CUpti_ActivityExternalCorrelation);
    case KIND(MARKER): return sizeof(CUpti_ActivityMarker2);
    case KIND(GRAPH_TRACE): return sizeof(CUpti_ActivityGraphTrace2);
    case KIND(OVERHEAD): return sizeof(CUpti_ActivityOverhead3);
    case KIND(STREAM): return sizeof(CUpti_ActivityStream);
    default: return 0;
    }
}

size_t record_size(const Client *client, uint32_t kind) {
    return client == CLASSIC ? classic_size(kind) : client->layouts[kind].size;
}

/* Each value goes both into a classic struct and into a list by field id. */
#define SET(field, member, value) (values[field] = (uint64_t)(value), record->member = (value))
#define SET_SPAN(prefix)                            \
    SET(prefix##_FIELD_START, start, event->start); \
    SET(prefix##_FIELD_END, end, event->end);       \
    SET(prefix##_FIELD_CORRELATION_ID, correlationId, event->correlation)
#define SET_WORK(prefix)                                    \
    SET_SPAN(prefix);                                       \
    SET(prefix##_FIELD_DEVICE_ID, deviceId, event->device); \
    SET(prefix##_FIELD_STREAM_ID, streamId, event->stream); \
    SET(prefix##_FIELD_GRAPH_ID, graphId, event->graph)

static void describe(const Event *event, uint64_t thread, uint64_t *values, void *classic) {
    values[KERNEL_FIELD_KIND] = ((CUpti_Activity *)classic)->kind = event->kind;
    if (event->kind == KIND(CONCURRENT_KERNEL)) {
        CUpti_ActivityKernel9 *record = classic;
        SET_WORK(KERNEL);
        SET(KERNEL_FIELD_NAME, name, event->name);
        SET(KERNEL_FIELD_GRAPH_NODE_ID, graphNodeId, event->id);
        SET(KERNEL_FIELD_GRID_X, gridX, event->grid);
        SET(KERNEL_FIELD_GRID_Y, gridY, 1);
        SET(KERNEL_FIELD_GRID_Z, gridZ, 1);
        SET(KERNEL_FIELD_BLOCK_X, blockX, event->block);
        SET(KERNEL_FIELD_BLOCK_Y, blockY, 1);
        SET(KERNEL_FIELD_BLOCK_Z, blockZ, 1);
        SET(KERNEL_FIELD_REGISTERS_PER_THREAD, registersPerThread, 32);
        SET(KERNEL_FIELD_LOCAL_MEMORY_TOTAL, localMemoryTotal_v2, event->local_total);
        SET(KERNEL_FIELD_CACHE_CONFIG_REQUESTED, cacheConfig.config.requested, 1);
        SET(KERNEL_FIELD_CACHE_CONFIG_EXECUTED, cacheConfig.config.executed, 2);
    } else if (event->kind == KIND(MEMCPY)) {
        CUpti_ActivityMemcpy5 *record = classic;
        SET_WORK(MEMCPY);
        SET(MEMCPY_FIELD_BYTES, bytes, event->bytes);
        SET(MEMCPY_FIELD_COPY_KIND, copyKind, event->copy_kind);
    } else if (event->kind == KIND(MEMSET)) {
        CUpti_ActivityMemset4 *record = classic;
        SET_WORK(MEMSET);
        SET(MEMSET_FIELD_BYTES, bytes, event->bytes);
    } else if (event->kind == KIND(GRAPH_TRACE)) {
        CUpti_ActivityGraphTrace2 *record = classic;
        SET_WORK(GRAPH_TRACE);
    } else if (event->kind == KIND(RUNTIME) || event->kind == KIND(DRIVER)) {
        CUpti_ActivityAPI *record = classic;
        SET_SPAN(API);
        SET(API_FIELD_CBID, cbid, event->cbid);
        SET(API_FIELD_THREAD_ID, threadId, thread);
    } else if (event->kind == KIND(MARKER)) {
        CUpti_ActivityMarker2 *record = classic;
        SET(MARKER_FIELD_FLAGS, flags, event->flags);
        SET(MARKER_FIELD_TIMESTAMP, timestamp, event->start);
        SET(MARKER_FIELD_ID, id, event->id);
        SET(MARKER_FIELD_THREAD_ID, objectId.pt.threadId, thread);
        SET(MARKER_FIELD_NAME, name, event->name);
    } else if (event->kind == KIND(STREAM)) {
        CUpti_ActivityStream *record = classic;
        SET(STREAM_FIELD_STREAM_ID, streamId, event->stream);
    }
}

void write_record(const Client *client, const Event *event, uint64_t thread, uint8_t *record) {
    uint64_t values[FIELDS] = {0}, classic[FIELDS] = {0};
    const Layout *layout = &client->layouts[event->kind];
    describe(event, thread, values, classic);
    if (client == CLASSIC) {
        memcpy(record, classic, classic_size(event->kind));
        return;
    }
    memset(record, 0xAA, layout->size); /* Padding is not promised to be zero. */
    for (size_t i = 0; i < layout->count; i++) {
        const CUpti_ActivityFieldLayoutEntry *entry = &layout->entries[i];
        memset(record + entry->offset, 0, entry->size);
        memcpy(record + entry->offset, &values[entry->fieldId], entry->size < 8 ? entry->size : 8);
    }
}
