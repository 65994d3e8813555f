/* The functions that the driver, NVTX and the agent call. */
#include "injection.h"

static pthread_once_t loading = PTHREAD_ONCE_INIT;
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static bool is_loaded;

static void load(void) { is_loaded = plan_load(); }

bool has_plan(void) {
    pthread_once(&loading, load);
    return is_loaded;
}

static void complain(const char *problem) {
    dprintf(STDERR_FILENO, "cuda-monitor: process %d (%s) is not recorded: %s\n", getpid(),
            program_invocation_short_name, problem);
}

static bool record_or_complain(Occasion occasion) {
    const char *refusal =
        has_plan() ? plan.refusal : "`run` has ended, or has another host or user";
    if (recorded_process && recorded_process != getpid())
        refusal = "it was forked after its parent's first NVTX call";
    if (refusal) {
        if (occasion == AT_INITIALISATION) complain(refusal);
        return false;
    }
    pthread_mutex_lock(&starting);
    if (!recorded_process && !start_recording(occasion != QUIETLY) && occasion != QUIETLY)
        complain(strerror(errno));
    /* An exit handler must be younger than the driver's, so `cuInit` adds ours again. */
    if (!is_over) guard_endings();
    pthread_mutex_unlock(&starting);
    return !is_over;
}

/* False if nothing is recorded. */
bool record_process(Occasion occasion) {
    sigset_t before = hold_write_signals();
    bool is_recording = record_or_complain(occasion);
    discard_write_signals(before);
    return is_recording;
}

static void begin(bool is_nvtx) {
    if (!is_left_to_python(is_nvtx)) record_process(is_nvtx ? AT_NVTX : AT_INITIALISATION);
}

/* The driver calls this within `cuInit`, before any context exists. */
EXPORTED int InitializeInjection(void) {
    int saved_errno = errno;
    begin(false);
    errno = saved_errno;
    return 1;
}

/* Each library that uses NVTX calls this once. A range can open before CUDA is initialised. */
EXPORTED int InitializeInjectionNvtx2(void *get_export_table) {
    begin(true);
    int (*initialise)(void *) = open_cupti() ? dlsym(libcupti, __func__) : NULL;
    return initialise ? initialise(get_export_table) : 0;
}
