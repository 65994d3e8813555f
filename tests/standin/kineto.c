/* A stand-in for the Kineto in libtorch_cpu.so: it makes the same CUPTI calls in the same order. */
#include "standin.h"

static CUpti_SubscriberHandle subscriber;
static bool is_cpu_only;
static size_t kernels, strangers, on_other_clock;
static uint8_t buffer[1 << 20];
static int buffers_out;
static void *loader, *api[2] = {&loader};

void *_ZN9libkineto3apiEv(void) { return api; }
void *_ZN9libkineto12ConfigLoader8instanceEv(void) { return &loader; }

static uint64_t ticks(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 2 * (time.tv_sec * UINT64_C(1000000000) + time.tv_nsec);
}

static void request(uint8_t **data, size_t *size, size_t *most) {
    *data = buffer, *size = sizeof buffer, *most = 0;
    buffers_out++;
}

static void complete(CUcontext context, uint32_t stream, uint8_t *data, size_t size, size_t filled) {
    strangers += data != buffer;
    buffers_out -= data == buffer;
    for (CUpti_Activity *record = NULL; !cuptiActivityGetNextRecord(data, filled, &record);) {
        if (record->kind != KIND(CONCURRENT_KERNEL)) continue;
        kernels++;
        on_other_clock += ((CUpti_ActivityKernel9 *)record)->start > 2 * ticks();
    }
}

void kineto_start(bool traces_gpu) {
    if (!api[1]) {
        is_cpu_only = cuptiSubscribe(&subscriber, NULL, NULL) ||
                      cuptiEnableCallback(0, subscriber, CUPTI_CB_DOMAIN_RESOURCE, 1);
        api[1] = api;
    }
    if (is_cpu_only) return;
    cuptiActivityRegisterTimestampCallback(ticks);
    cuptiActivityRegisterCallbacks(request, complete);
    if (traces_gpu) cuptiActivityEnable(KIND(CONCURRENT_KERNEL));
    cuptiActivityEnable(KIND(RUNTIME));
}

/* The number of kernels since the start, or -1 if it got a wrong buffer or a wrong clock. */
long kineto_stop(bool traces_gpu) {
    if (traces_gpu && !is_cpu_only) cuptiActivityDisable(KIND(CONCURRENT_KERNEL));
    if (!is_cpu_only) cuptiActivityDisable(KIND(RUNTIME));
    if (buffers_out) cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    long count = strangers || on_other_clock ? -1 : (long)kernels;
    kernels = strangers = on_other_clock = 0;
    return count;
}

static void *start_on_demand(void *unused) { return kineto_start(true), NULL; }
static void *stop_on_demand(void *count) { return *(long *)count = kineto_stop(true), NULL; }

/* Starts or stops as the daemon does, from a thread that Python does not know. */
long kineto_on_demand(bool start) {
    pthread_t thread;
    long count = 0;
    pthread_create(&thread, NULL, start ? start_on_demand : stop_on_demand, &count);
    pthread_join(thread, NULL);
    return count;
}
