// Graphs whose work CUPTI records only in part. Each replay keeps the GPU busy for 2 ms.
static __device__ void spin_for(unsigned long long nanoseconds) {
    unsigned long long began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - began < nanoseconds);
}

extern "C" __global__ void reset(int *turns) { *turns = 0; }
extern "C" __global__ void child() { spin_for(2000000); }
extern "C" __global__ void parent(cudaGraphExec_t graph) {
    cudaGraphLaunch(graph, cudaStreamGraphFireAndForget);
}
extern "C" __global__ void turn(int *turns, cudaGraphConditionalHandle again) {
    spin_for(100000);
    cudaGraphSetConditional(again, ++*turns % 20 != 0);
}

static cudaGraphNode_t add_kernel(cudaGraph_t graph, void *kernel, void **arguments) {
    cudaGraphNode_t node;
    cudaKernelNodeParams parameters = {kernel, dim3(1), dim3(1), 0, arguments};
    cudaGraphAddKernelNode(&node, graph, nullptr, 0, &parameters);
    return node;
}

static cudaGraph_t new_graph() {
    cudaGraph_t graph;
    cudaGraphCreate(&graph, 0);
    return graph;
}

static cudaGraphExec_t instantiate(cudaGraph_t graph, int flags = 0) {
    cudaGraphExec_t result;
    return cudaGraphInstantiate(&result, graph, flags) ? nullptr : result;
}

static cudaGraphExec_t make_loop(bool has_head) {
    int *turns;
    cudaMalloc(&turns, sizeof *turns);
    cudaMemset(turns, 0, sizeof *turns);
    cudaGraph_t graph = new_graph();
    cudaGraphNodeParams loop = {cudaGraphNodeTypeConditional};
    cudaGraphConditionalHandleCreate(&loop.conditional.handle, graph, 1, cudaGraphCondAssignDefault);
    loop.conditional.type = cudaGraphCondTypeWhile;
    loop.conditional.size = 1;
    void *arguments[] = {&turns, &loop.conditional.handle};
    cudaGraphNode_t node, head = has_head ? add_kernel(graph, (void *)reset, arguments) : nullptr;
    cudaGraphAddNode(&node, graph, has_head ? &head : nullptr, nullptr, has_head, &loop);
    add_kernel(loop.conditional.phGraph_out[0], (void *)turn, arguments);
    return instantiate(graph);
}

extern "C" cudaGraphExec_t loop_after_a_kernel() { return make_loop(true); }
extern "C" cudaGraphExec_t loop_alone() { return make_loop(false); }

extern "C" cudaGraphExec_t device_launch() {
    cudaGraph_t inner = new_graph(), outer = new_graph();
    add_kernel(inner, (void *)child, nullptr);
    cudaGraphExec_t launched = instantiate(inner, cudaGraphInstantiateFlagDeviceLaunch);
    cudaGraphUpload(launched, 0);
    void *arguments[] = {&launched};
    add_kernel(outer, (void *)parent, arguments);
    return instantiate(outer);
}

extern "C" int replay(cudaGraphExec_t graph, int times) {
    for (int i = 0; i < times; i++) cudaGraphLaunch(graph, 0);
    return cudaGetLastError();
}

extern "C" int synchronize() { return cudaDeviceSynchronize(); }
