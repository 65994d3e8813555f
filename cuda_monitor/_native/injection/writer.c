/* The writing thread. Ten times a second it flushes CUPTI and writes a segment. */
#include "injection.h"

#include <fcntl.h>

#define SAVING_PATIENCE_NS (5000 * MS)

pid_t recorded_process;
static pthread_mutex_t turning = PTHREAD_MUTEX_INITIALIZER;
static sem_t wake;
static atomic_size_t saves_asked, saves_done;
static _Atomic uint64_t gpu_deadline;
static atomic_bool is_exiting;
static bool has_devices;
static size_t spooled_stacks, current_capture;

static void spool_process_facts(void) {
    char text[PATH_MAX];
    int file = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t size = read(file, text, sizeof text);
    close(file);
    spool_add("command", text, size > 0 ? size : 0, 0);
    spool_print("pid", "%d", recorded_process);
    for (const char *name = NULL; (name = plan_next("variable", name));)
        if (getenv(name)) spool_print("variable", "%s=%s", name, getenv(name));
    spool_cupti_facts();
    spool_call_layout();
}

static long device_attribute(CUdevice_attribute attribute, CUdevice device) {
    int value = 0;
    DRIVER(cuDeviceGetAttribute, &value, attribute, device);
    return value;
}

/* False until CUDA has been initialised. */
static bool spool_devices(void) {
    int count = 0;
    if (DRIVER(cuDeviceGetCount, &count)) return false;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CUdevice device = 0;
        char name[256] = "";
        size_t bytes = 0;
        DRIVER(cuDeviceGet, &device, ordinal);
        DRIVER(cuDeviceGetName, name, sizeof name, device);
        DRIVER(cuDeviceTotalMem, &bytes, device);
#define ASK(name) device_attribute(CU_DEVICE_ATTRIBUTE_##name, device)
        spool_print("device", "%d %ld %zu %ld %ld %ld.%ld %s", ordinal, ASK(MULTIPROCESSOR_COUNT),
                    bytes, 2000 * ASK(MEMORY_CLOCK_RATE) * ASK(GLOBAL_MEMORY_BUS_WIDTH) / 8,
                    1000 * ASK(CLOCK_RATE), ASK(COMPUTE_CAPABILITY_MAJOR),
                    ASK(COMPUTE_CAPABILITY_MINOR), name);
    }
    return true;
}

/* What later segments depend on is written again if its own was lost. */
static void write_segment(bool is_ending) {
    bool adds_devices = !has_devices && spool_devices();
    spool_calls();
    size_t stacks = spool_stacks(spooled_stacks);
    spool_records(is_ending);
    if (spool_commit(is_ending)) {
        has_devices |= adds_devices;
        spooled_stacks = stacks;
    } else if (is_ending) {
        spool_commit(true); /* The count of what was lost needs hardly any room. */
    }
}

static void wait_for_gpu(uint64_t deadline) {
    for (flush_cupti(true); has_unfinished_work() && now() < deadline; flush_cupti(true))
        nap(2 * MS);
}

static bool has_lasted_enough(void) {
    if (plan.is_armed) return spool_wanted_from() != current_capture || spool_is_neglected();
    return plan.duration && tracing_began && now() > (uint64_t)tracing_began + plan.duration;
}

static void begin_if_due(void) {
    if (!plan.waits_for_profiler && now() >= (uint64_t)plan.not_before) begin_tracing();
}

static void end_recording(void) {
    end_tracing();
    if (!plan.is_armed) close_buffers(); /* The next capture may go on in one of them. */
    wait_for_gpu(now() + GPU_PATIENCE_NS);
}

/* False once nothing more is to be recorded. */
static bool take_a_turn(void) {
    size_t asked = saves_asked;
    bool is_ending = asked != saves_done, is_last = is_ending && is_exiting;
    if (!has_our_clock()) { /* Neither its records nor its kinds are ours any more. */
        note("recording ended early, as another profiler took CUPTI");
        is_ending = is_last = true;
    } else if (is_ending) {
        if (is_last) close_buffers(); /* Other threads may go on launching until the very end. */
        wait_for_gpu(gpu_deadline);
    } else if (has_lasted_enough() || spool_is_gone()) {
        end_recording();
        is_ending = is_last = true;
    } else {
        begin_if_due();
        flush_cupti(false);
    }
    write_segment(is_ending);
    saves_done = asked;
    return !is_last;
}

static void *write_segments(void *unused) {
    while (!is_over) {
        wait_for(&wake, TICK_NS);
        pthread_mutex_lock(&turning);
        if (!is_over && !take_a_turn()) is_over = true;
        pthread_mutex_unlock(&turning);
    }
    if (plan_is_abandoned()) spool_restart(0); /* Nobody is left to delete them. */
    return NULL;
}

/* Takes the writing thread's last turn for it. */
void end_for_successor(const Successor *agent) {
    pthread_mutex_lock(&turning);
    if (!is_over) flush_cupti(true);
    give_buffers_to(agent);
    if (!is_over) {
        nap(TICK_NS / 5); /* Other threads may be about to finish a record or a logged call. */
        spool_print("handed_over", "1");
        write_segment(true);
    }
    is_over = true;
    pthread_mutex_unlock(&turning);
}

/* Each capture is a whole spool. If CUPTI cannot be used, that holds only the reason. */
static void record_capture(size_t first_segment) {
    spool_calls();
    spool_restart(current_capture = first_segment);
    has_devices = false;
    spooled_stacks = 0;
    spool_process_facts();
    if (!is_over && !has_our_clock()) {
        note("another profiler has taken CUPTI");
        is_over = true;
    }
    if (!is_over) {
        hear_calls();
        nap(TICK_NS / 2); /* The barrier knows nothing of the launches that were under way. */
        begin_tracing();
    }
    spool_commit(is_over);
    if (is_over) return;
    do wait_for(&wake, TICK_NS);
    while (take_a_turn());
    tracing_began = 0;
}

static void *await_captures(void *unused) {
    while (!is_exiting && !spool_is_gone()) {
        size_t wanted = spool_wanted_from();
        if (wanted && wanted != current_capture) record_capture(wanted);
        saves_done = saves_asked;
        wait_for(&wake, TICK_NS);
    }
    is_over = true;
    return NULL;
}

/* A forked child has no writing thread, and a flush would hang there. */
static void in_forked_child(void) {
    is_over = true;
    unlock_buffers();
}

/* False, with `errno` set, if there is no spool. Any other failure can be noted there. */
bool start_recording(bool spools_failure) {
    recorded_process = getpid();
    is_over = true;
    if (!spool_create()) return false;
    is_over = !attach_cupti();
    if (is_over && !spools_failure) {
        recorded_process = 0; /* A later attempt may tell why. */
        return true;
    }
    sem_init(&wake, 0, 0);
    pthread_atfork(NULL, NULL, in_forked_child);
    if (plan.is_armed) {
        is_over |= !start_thread(await_captures, NULL);
        return true;
    }
    spool_process_facts();
    if (!spool_commit(is_over)) {
        is_over = true;
        errno = ENOSPC;
        return false;
    }
    if (is_over) return true;
    begin_if_due();
    if (start_thread(write_segments, NULL)) return true;
    end_tracing();
    is_over = true;
    errno = EAGAIN;
    return false;
}

/* Has all that is recorded written out, as the process may be about to end.
 *
 * This is safe in a signal handler. It gives up in time, since the caller may hold a lock of
 * CUPTI's. Unless `is_last`, recording goes on if the process does. */
void save_now(int64_t gpu_patience_ns, bool is_last) {
    if (is_over || recorded_process != getpid()) return;
    int saved_errno = errno;
    uint64_t deadline = now() + SAVING_PATIENCE_NS;
    gpu_deadline = now() + gpu_patience_ns;
    if (is_last) is_exiting = true;
    size_t ticket = ++saves_asked;
    sem_post(&wake);
    while (saves_done < ticket && !is_over && now() < deadline) nap(MS);
    errno = saved_errno;
}
