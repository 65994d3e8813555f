// A program with no Python in it. It takes each of its arguments as a step.
#include <cuda_profiler_api.h>
#include <nvtx3/nvToolsExt.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

template <typename T> __global__ void saxpy(T a, T *x) { x[threadIdx.x] += a; }

__global__ void spin(long long nanoseconds) {
    long long begin, now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(begin));
    do asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    while (now - begin < nanoseconds);
}

static float *x;

static void work() {
    static float host[256];
    nvtxRangePushA("work");
    if (!x) cudaMalloc(&x, sizeof host);
    cudaMemcpy(x, host, sizeof host, cudaMemcpyHostToDevice);
    nvtxRangePushA("inner");
    for (int i = 0; i < 100; i++) saxpy<<<1, 256>>>(2.0f, x);  // The line of saxpy.
    nvtxRangePop();
    spin<<<1, 1>>>(5000000);  // The line of spin.
    cudaMemcpy(host, x, sizeof host / 2, cudaMemcpyDeviceToHost);
    nvtxRangePop();
}

// The queue never runs dry. This is killed after 3 s, and first says how many kernels finished.
static void never_idle() {
    std::vector<cudaEvent_t> events(100);
    for (auto &event : events) {
        cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
        spin<<<1, 1>>>(100000000);
        cudaEventRecord(event);
    }
    sleep(3);
    int finished = 0;
    for (auto &event : events) finished += cudaEventQuery(event) == cudaSuccess;
    printf("%d\n", finished);
    fflush(stdout);
    raise(SIGKILL);
}

static void threads() {
    std::vector<std::thread> all;
    for (int i = 0; i < 4; i++)
        all.emplace_back([] {
            for (int i = 0; i < 50000; i++) saxpy<<<1, 1, 0, cudaStreamPerThread>>>(1.0f, x);
        });
    for (auto &thread : all) thread.join();
}

static std::thread lingering;

static void linger() {
    for (int i = 0; i < 30; i++) work(), usleep(100000);
}

static void graph() {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal);
    for (int i = 0; i < 500; i++) saxpy<<<1, 1, 0, cudaStreamPerThread>>>(1.0f, x);
    cudaStreamEndCapture(cudaStreamPerThread, &graph);
    cudaGraphInstantiate(&replay, graph, 0);
    for (int i = 0; i < 800; i++) cudaGraphLaunch(replay, cudaStreamPerThread);
}

static void crowd() {
    for (int i = 0; i < 4; i++) threads(), usleep(100000);
}

// Each buffer is held for a second, while its work finishes bit by bit on two streams.
static void queue_up() {
    cudaStream_t streams[2];
    for (auto &stream : streams) cudaStreamCreate(&stream);
    for (int round = 0; round < 3; round++) {
        for (auto stream : streams)
            for (int i = 0; i < 50; i++) {
                spin<<<1, 1, 0, stream>>>(20000000);
                saxpy<<<1, 1, 0, stream>>>(1.0f, x);
            }
        cudaDeviceSynchronize();
    }
}

int main(int count, char **words) {
    for (int i = 1; i < count; i++) {
        std::string step = words[i];
        if (step == "push") nvtxRangePushA("main");
        if (step == "pop") nvtxRangePop();
        if (step == "work") work();
        if (step.rfind("until=", 0) == 0) {
            work(), puts("up"), fflush(stdout);
            while (access(words[i] + 6, F_OK)) work();
        }
        if (step == "never_idle") never_idle();
        if (step == "threads") threads();
        if (step == "graph") graph();
        if (step == "unawaited") spin<<<1, 1>>>(200000000);
        if (step == "sleep") sleep(1);
        if (step == "start") cudaProfilerStart();
        if (step == "stop") cudaProfilerStop();
        if (step == "reset") cudaDeviceReset(), x = nullptr;
        if (step == "sync" && cudaDeviceSynchronize()) return 1;
        if (step == "wait_for_gpu")
            for (;;) cudaDeviceSynchronize();
        if (step == "_exit") _exit(3);
        if (step == "exit_aside") std::thread([] { exit(3); }).join();
        if (step == "linger") lingering = std::thread(linger), usleep(100000);
        if (step == "crowd") lingering = std::thread(crowd), usleep(100000);
        if (step == "queue_up") queue_up();
        if (step == "kill") raise(SIGKILL);
        if (step == "_exit_in_handler") signal(SIGUSR2, [](int) { _exit(3); }), raise(SIGUSR2);
        if (step == "miss") execlp("no such program", "", nullptr);
        if (step == "await") lingering.join();
        if (step == "term") raise(SIGTERM);
        if (step == "exec") execl(words[0], words[0], "work", nullptr);
        if (step == "fork") fork() ? (void)wait(nullptr) : exit(0);
    }
    return 3;
}
