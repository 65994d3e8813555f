/* A program on the stand-ins that has no Python. It takes each of its arguments as a step. */
#include "standin.h"

#include <dlfcn.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#define CALL(name) CUPTI_DRIVER_TRACE_CBID_##name
void standin_call(uint32_t call, const char *name, const char *recorded_name, bool hangs);
void standin_mark(uint32_t flags, uint32_t id, const char *name, CUpti_CallbackId call);
void standin_notify(CUpti_CallbackDomain, CUpti_CallbackId);
bool standin_is_enabled(uint32_t kind);

static void launch(const char *name, int count) {
    for (int i = 0; i < count; i++) standin_call(CALL(cuLaunchKernel), name, name, false);
}

/* These two have frames of one size, so only their return addresses tell their stacks apart. */
static void left(void) { launch("left", 3); }
static void right(void) { launch("right", 2); }

static void *launch_many(void *unused) { return launch("many", 3000), NULL; }

static void threads(void) {
    pthread_t all[3];
    for (int i = 0; i < 3; i++) pthread_create(&all[i], NULL, launch_many, NULL);
    for (int i = 0; i < 3; i++) pthread_join(all[i], NULL);
}

static void push(void) {
    void *library = dlopen(getenv("NVTX_INJECTION64_PATH"), RTLD_LAZY);
    if (((int (*)(void *))dlsym(library, "InitializeInjectionNvtx2"))(NULL))
        standin_mark(CUPTI_ACTIVITY_FLAG_MARKER_START, 1, "outer", 0);
}

/* Waits until `run` has saved this process's first kernels. */
static void wait_until_saved(void) {
    char pattern[64];
    glob_t found;
    sprintf(pattern, "job/*-%d/kernels/*.parquet", getpid());
    while (glob(pattern, 0, NULL, &found)) usleep(10000);
}

static void wait_until_tracing_is(bool wanted) {
    while (standin_is_enabled(KIND(CONCURRENT_KERNEL)) != wanted) usleep(1000);
}

static uint64_t other_clock(void) { return 1; }

int main(int count, char **words) {
    for (int i = 1; i < count; i++) {
#define STEP(name) if (!strcmp(words[i], name))
        STEP("init") cuInit(0);
        STEP("push") push();
        STEP("pop") standin_mark(CUPTI_ACTIVITY_FLAG_MARKER_END, 1, NULL, 0);
        STEP("left") left();
        STEP("right") right();
        STEP("loop") while (access("done", F_OK)) left(), right(), usleep(2000);
        STEP("threads") threads();
        STEP("pause") usleep(300000);
        STEP("hang") standin_call(CALL(cuLaunchKernel), "hang", "hang", true);
        STEP("unload")
        standin_notify(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING);
        STEP("stale") standin_call(CALL(cuLaunchKernel), "fresh", "stale", false);
        STEP("start") standin_call(CALL(cuProfilerStart), NULL, NULL, false);
        STEP("stop") standin_call(CALL(cuProfilerStop), NULL, NULL, false);
        STEP("saved") wait_until_saved();
        STEP("on") wait_until_tracing_is(true);
        STEP("off") wait_until_tracing_is(false);
        STEP("rival") cuptiActivityRegisterTimestampCallback(other_clock);
        STEP("subscribe") cuptiSubscribe(&(CUpti_SubscriberHandle){0}, NULL, NULL);
        STEP("fork") fork() ? (void)wait(NULL) : exit(0);
        STEP("_exit") _exit(3);
        STEP("term") raise(SIGTERM);
        STEP("kill") raise(SIGKILL);
        STEP("orphan") kill(atoi(getenv("RUN")), SIGKILL);
        STEP("miss") execlp("no such program", "", NULL);
        STEP("exec") execl(words[0], words[0], "init", "right", NULL);
    }
    return 3;
}
