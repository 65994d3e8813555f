/* Gives CUPTI to a Python's agent, after the library has stood in for it.
 *
 * Nothing is recorded between the two, and unsubscribing can crash a thread that is in a callback.
 * So the library gives way only while the GPU is idle and no thread that has used it can go on. */
#include "injection.h"

#define SEVERAL_THREADS -1

bool is_standing_in;
static atomic_int sole_caller;
static atomic_bool is_caller_waiting;
static _Atomic enum { UNASKED, ASKED, REFUSED, GRANTED } request;

void note_calling_thread(pid_t thread) {
    int known = 0;
    if (sole_caller == thread || sole_caller == SEVERAL_THREADS) return;
    if (!atomic_compare_exchange_strong(&sole_caller, &known, thread)) sole_caller = SEVERAL_THREADS;
}

/* This thread begins or ends a wait for the agent's start. */
void note_waiting_thread(bool is_waiting) {
    if (sole_caller == syscall(SYS_gettid)) is_caller_waiting = is_waiting;
}

static bool are_threads_still(void) {
    int caller = sole_caller;
    if (caller == SEVERAL_THREADS) return false;
    return !caller || is_caller_waiting || syscall(SYS_tgkill, getpid(), caller, 0);
}

/* The writing thread asks this at each turn, and ends the recording if it is true. */
bool grants_handover(void) {
    if (request != ASKED) return false;
    bool is_safe = are_threads_still() && wait_for_gpu(now() + GPU_PATIENCE_NS);
    request = is_safe && are_threads_still() ? GRANTED : REFUSED;
    return request == GRANTED;
}

/* False if the library keeps CUPTI. */
bool hand_over(void) {
    request = ASKED;
    wake_writer();
    while (request != REFUSED && !is_over) nap(MS);
    if (request != GRANTED) return false;
    CUPTI(cuptiActivityFlushAll, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); /* It keeps no buffer of ours. */
    unsubscribe();
    release_signals();
    return true;
}
