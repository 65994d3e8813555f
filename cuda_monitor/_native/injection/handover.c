/* Gives CUPTI to a Python's agent, after the library has stood in for it.
 *
 * Other threads may be launching, so nothing is turned off. The library keeps its subscription and
 * its buffer callbacks, and from one moment on passes all their calls to the agent's. The buffers
 * that CUPTI holds then go to the agent too. */
#include "injection.h"

atomic_bool is_standing_in;
const Successor *_Atomic successor;

/* The agent calls this once it is ready for records. The spool has ended when it returns. */
EXPORTED void cuda_monitor_hand_over(const Successor *agent) {
    static Successor kept;
    kept = *agent;
    sigset_t before = hold_write_signals();
    end_for_successor(&kept);
    discard_write_signals(before);
    is_standing_in = false;
}

/* These tell the agent what it takes over. */

EXPORTED int cuda_monitor_has_stood_in(void) { return is_standing_in || successor; }
EXPORTED int cuda_monitor_has_enabled(uint32_t kind) { return kind < KINDS && is_enabled[kind]; }
EXPORTED int cuda_monitor_is_noting_names(void) { return is_noting_names; }
EXPORTED int cuda_monitor_traced_ms(void) {
    return tracing_began ? (now() - tracing_began) / MS : 0;
}
