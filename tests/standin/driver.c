/* A stand-in for libcuda.so.1, with one device and as few calls as the package needs. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

CUresult standin_sticky_error;
cuuint64_t standin_graph_flags;
unsigned long long standin_buffer_id, standin_allocations, standin_function_questions;
static int initialised;
static __thread int pushed;

#define ANSWER(statement) \
    return initialised ? ((statement), CUDA_SUCCESS) : CUDA_ERROR_NOT_INITIALIZED
#define PRIMARY ((CUcontext)&initialised)

CUresult cuInit(unsigned flags) {
    if (getenv("STANDIN_NO_DEVICE")) return CUDA_ERROR_NO_DEVICE;
    const char *injected = initialised ? NULL : getenv("CUDA_INJECTION64_PATH");
    initialised = 1;
    void *library = injected ? dlopen(injected, RTLD_NOW) : NULL;
    if (library) ((int (*)(void))dlsym(library, "InitializeInjection"))();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    const char *wanted = getenv("STANDIN_DRIVER_VERSION");
    *version = wanted ? atoi(wanted) : 13000;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED"
            : error == CUDA_ERROR_NO_DEVICE   ? "CUDA_ERROR_NO_DEVICE"
                                              : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) { ANSWER(*count = 1); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { ANSWER(*device = ordinal); }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    ANSWER(snprintf(name, size, "Stand-in GPU"));
}
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { ANSWER(*bytes = 1 << 30); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ANSWER(*value = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT       ? 132
                    : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
                    : attribute == CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR ? 2048
                                                                                      : 0);
}

/* A function's handle holds its local size, and in its lowest bit, whether it is a library's. */
static CUresult local_size(int *size, size_t handle, int is_of_library) {
    __atomic_add_fetch(&standin_function_questions, 1, __ATOMIC_RELAXED);
    if (!handle || (handle & 1) != is_of_library) return CUDA_ERROR_INVALID_HANDLE;
    ANSWER(*size = (handle & 0xFFFF) >> 1);
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    return local_size(value, (size_t)function, 0);
}
CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel,
                              CUdevice device) {
    return local_size(value, (size_t)kernel, 1);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ANSWER((*flags = 0, *active = !getenv("STANDIN_NO_CONTEXT")));
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ANSWER(*context = PRIMARY);
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { ANSWER(0); }
CUresult cuCtxGetCurrent(CUcontext *context) { ANSWER(*context = pushed ? PRIMARY : NULL); }
CUresult cuCtxGetDevice(CUdevice *device) {
    if (getenv("STANDIN_NO_CONTEXT")) return CUDA_ERROR_INVALID_CONTEXT;
    ANSWER(*device = 0);
}
CUresult cuCtxPushCurrent(CUcontext context) { ANSWER(pushed++); }
CUresult cuCtxPopCurrent(CUcontext *context) { ANSWER((pushed--, *context = PRIMARY)); }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return *value = 1024, standin_sticky_error; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { ANSWER((void)mode); }

/* For the markers after graph replays. */
CUresult cuGraphExecGetFlags(CUgraphExec graph, cuuint64_t *flags) {
    ANSWER(*flags = standin_graph_flags);
}
/* A graph's handle is its number of nodes, and all of them are conditional. */
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    ANSWER(*count = (size_t)graph);
}
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
    ANSWER(*type = CU_GRAPH_NODE_TYPE_CONDITIONAL);
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { ANSWER(*status = 0); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { ANSWER(*context = (CUcontext)1); }
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    ANSWER((*address = 1 << 20, __atomic_add_fetch(&standin_allocations, 1, __ATOMIC_RELAXED)));
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ANSWER(*(unsigned long long *)value = standin_buffer_id);
}
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
    ANSWER(((void (*)(size_t))dlsym(RTLD_DEFAULT, "standin_nested_memset"))(size));
}
