// Kernels with stack frames of several sizes, and each way to launch them.
#include <cstdio>

__device__ int result;

template <int words> __global__ void framed(int index) {
    int array[words];
    for (int i = 0; i < words; i++) array[(i + index) % words] = i * clock();
    result = array[index];
}

// Loading this one can make the driver reserve more for every thread.
__global__ void printing(int index) {
    if (index) printf("%d\n", index), free(malloc(index));
}

static void (*const kernels[])(int) = {framed<6>, framed<100>, framed<660>, framed<8>, printing};

extern "C" int local_size(int number) {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, kernels[number]) ? -1 : (int)attributes.localSizeBytes;
}

extern "C" int launch(int number) {
    kernels[number]<<<1, 1, 0, cudaStreamPerThread>>>(0);
    return cudaGetLastError();
}

extern "C" int launch_with_config(int number) {
    cudaLaunchConfig_t config = {dim3(1), dim3(1), 0, cudaStreamPerThread};
    return cudaLaunchKernelEx(&config, kernels[number], 0);
}

extern "C" int launch_cooperative(int number) {
    int index = 0;
    void *arguments[] = {&index};
    return cudaLaunchCooperativeKernel(kernels[number], 1, 1, arguments, 0, cudaStreamPerThread);
}

static cudaGraphExec_t instance;

extern "C" int capture(int number) {
    cudaGraph_t graph;
    cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal);
    launch(number);
    return cudaStreamEndCapture(cudaStreamPerThread, &graph) ||
           cudaGraphInstantiate(&instance, graph, 0);
}

extern "C" int replay() { return cudaGraphLaunch(instance, cudaStreamPerThread); }
extern "C" int synchronize() { return cudaDeviceSynchronize(); }
