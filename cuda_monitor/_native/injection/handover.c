/* Gives CUPTI to a Python's agent, after the library has stood in for it.
 *
 * Other threads may be launching, so nothing is turned off. The library keeps its subscription and
 * its buffer callbacks, and from one moment on passes all their calls to the agent's. The buffers
 * that CUPTI holds then go to the agent too, and so do the NVTX ranges that are open. */
#include "injection.h"

atomic_bool is_standing_in;
const Successor *_Atomic successor;

enum { MARKER_BYTES = 64 << 10 };
/* Copies of the records that began the NVTX ranges which are still open, as a buffer holds them. */
static uint8_t *open_markers;
static size_t open_bytes;

/* Call with each marker that is spooled. */
void follow_marker(const CUpti_ActivityMarker2 *marker, size_t size) {
    if (!open_markers && !(open_markers = reserve(2 * MARKER_BYTES))) return;
    if (marker->flags & CUPTI_ACTIVITY_FLAG_MARKER_START && open_bytes + size <= MARKER_BYTES) {
        memcpy(open_markers + open_bytes, marker, size);
        open_bytes += size;
    }
    if (!(marker->flags & CUPTI_ACTIVITY_FLAG_MARKER_END)) return;
    for (size_t at = 0; at < open_bytes; at += size) {
        if (((CUpti_ActivityMarker2 *)(open_markers + at))->id != marker->id) continue;
        open_bytes -= size;
        memmove(open_markers + at, open_markers + at + size, open_bytes - at);
    }
}

/* The agent calls this once it is ready for records. The spool has ended when it returns. */
EXPORTED void cuda_monitor_hand_over(const Successor *agent) {
    static Successor kept;
    kept = *agent;
    sigset_t before = hold_write_signals();
    end_for_successor(&kept);
    discard_write_signals(before);
    if (open_bytes) {
        kept.adopt_buffer(kept.user_data, open_markers, MARKER_BYTES, NULL, 0);
        kept.take_buffer_back(NULL, 0, open_markers, MARKER_BYTES, open_bytes);
    }
    is_standing_in = false;
}

/* These tell the agent what it takes over. */

EXPORTED int cuda_monitor_has_stood_in(void) { return is_standing_in || successor; }
EXPORTED int64_t cuda_monitor_clock_offset(void) { return plan.boot_time; }
EXPORTED int cuda_monitor_has_enabled(uint32_t kind) { return kind < KINDS && is_enabled[kind]; }
EXPORTED int cuda_monitor_is_noting_names(void) { return is_noting_names; }
EXPORTED int cuda_monitor_traced_ms(void) {
    return tracing_began ? (now() - tracing_began) / MS : 0;
}
