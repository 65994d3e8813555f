/* Gives CUPTI to a Python's agent, after the library has stood in for it.
 *
 * Other threads may be launching, so nothing is turned off. The library keeps its subscription and
 * its buffer callbacks, and from one moment on passes all their calls to the agent's. */
#include "injection.h"

atomic_bool is_standing_in;
const Successor *_Atomic successor;

/* The agent calls this once it is ready for records. */
EXPORTED void cuda_monitor_hand_over(CUpti_CallbackFunc callback, void *user_data,
                                     CUpti_BuffersCallbackRequestFunc lend_buffer,
                                     CUpti_BuffersCallbackCompleteFunc take_buffer_back) {
    static Successor agent;
    agent = (Successor){callback, user_data, lend_buffer, take_buffer_back, now()};
    pthread_mutex_lock(&switching);
    successor = &agent;
    is_standing_in = false;
    pthread_mutex_unlock(&switching);
}

/* These tell the agent what it has taken over. */

EXPORTED int cuda_monitor_has_stood_in(void) { return is_standing_in || successor; }
EXPORTED int cuda_monitor_has_enabled(uint32_t kind) { return kind < KINDS && is_enabled[kind]; }
EXPORTED int cuda_monitor_is_noting_names(void) { return is_noting_names; }

/* CUPTI goes on filling the library's last buffer, until that is full or a flush finds it idle. */
EXPORTED int cuda_monitor_has_lent_buffers(void) { return has_buffers(LENT); }
