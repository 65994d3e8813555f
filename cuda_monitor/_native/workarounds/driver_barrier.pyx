"""Keeps the program's threads out of the driver while kinds are enabled or disabled.

Before 13.0 Update 1, CUPTI holds a lock of its own while it disables kernel tracing, and then
waits for the GPU and for a lock of the driver's. A graph launch takes the two locks in the other
order, and both threads hang for good. So the subscriber callback counts the driver calls in
progress, and holds new ones at their entry for that moment.

A kernel whose launch is under way while its kind is enabled can get a record that never
completes, and that holds back all later ones. So launches pause for enabling too.
"""

from posix.unistd cimport usleep

from cuda_monitor._native.system cimport (
    atomic_add,
    atomic_get,
    atomic_set,
    pthread_atfork,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    steady,
)
from cuda_monitor._native cimport abi

cdef extern from *:
    """
    static __thread size_t cm_depth, cm_entered_in;
    static __thread int cm_is_keeper;
    """
    size_t depth "cm_depth"
    size_t entered_in "cm_entered_in"
    bint is_keeper "cm_is_keeper"

cdef unsigned POLL_US = 100
# In case CUPTI waits for GPU work that it did not trace, and that work for a thread that is held.
cdef int64_t LONGEST_HOLD_NS = 10 * <int64_t>1_000_000_000
# A call that began before the callbacks were on is not counted. Where other threads are about,
# give such a call this long to end.
cdef int64_t STRAGGLER_NS = 25_000_000
# A pause ends by itself, since a thread that is held may have the GIL that `gate_resume` needs.
cdef int64_t LONGEST_PAUSE_NS = 100_000_000
cdef int64_t LAUNCH_PATIENCE_NS = 2_000_000_000

cdef pthread_mutex_t keeping  # Held by the thread that closed the gate.
cdef pthread_mutex_t lock
cdef size_t inside
cdef size_t held
cdef size_t era  # Calls that were entered under an earlier subscription never report their exit.
cdef size_t closed
cdef size_t paused_until


cdef void gate_reset() noexcept nogil:
    """Forget the calls in progress. Call before their callbacks are turned on."""
    global inside
    pthread_mutex_lock(&lock)
    atomic_add(&era, 1)
    inside = 0
    pthread_mutex_unlock(&lock)


cdef void gate_pass(size_t* in_use, bint entering) noexcept nogil:
    """Call at the entry and the exit of a driver call."""
    global depth
    if not atomic_get(in_use) or is_keeper:
        return
    if entered_in != atomic_get(&era):
        depth = 0
    if entering:
        if not depth:
            enter()
        depth += 1
    elif depth:
        depth -= 1
        if not depth:
            leave()


cdef void enter() noexcept nogil:
    global entered_in, inside
    cdef int64_t deadline = 0
    pthread_mutex_lock(&lock)
    while atomic_get(&closed) or is_paused():
        if not deadline:
            deadline = steady() + LONGEST_HOLD_NS
            atomic_add(&held, 1)
        if steady() > deadline:
            break
        pthread_mutex_unlock(&lock)
        usleep(POLL_US)
        pthread_mutex_lock(&lock)
    inside += 1
    entered_in = era
    pthread_mutex_unlock(&lock)
    if deadline:
        atomic_add(&held, <size_t>-1)


cdef void leave() noexcept nogil:
    global inside
    pthread_mutex_lock(&lock)
    inside -= entered_in == era
    pthread_mutex_unlock(&lock)


cdef bint gate_disable(
    const uint32_t* kinds, size_t count, IsBusy is_busy, void* argument, int64_t quiet_ns,
    int64_t patience_ns
) noexcept nogil:
    """Disable the kinds once no call or traced work has been in progress for `quiet_ns`.

    False, with nothing disabled, if that does not come about in `patience_ns`. `is_busy`, which
    may be null, tells whether CUPTI holds any record.
    """
    close_gate()
    cdef bint alone = wait_until_alone(is_busy, argument, quiet_ns, patience_ns)
    if alone:
        for i in range(count):
            abi.cuptiActivityDisable(<abi.CUpti_ActivityKind>kinds[i])
    open_gate()
    return alone


cdef abi.CUptiResult gate_enable(
    uint32_t kind, size_t* raised, size_t* lowered, int64_t patience_ns
) noexcept nogil:
    """Enable a kind and set its guards' flags, either of which may be null, between two calls.

    A pause will not do for this, as it can end by itself.
    """
    global is_keeper
    cdef bint was_keeper = is_keeper
    close_gate()
    cdef int64_t deadline = steady() + patience_ns
    while has_company() and steady() < deadline:
        usleep(POLL_US)
    if raised:
        atomic_set(raised, True)
    if lowered:
        atomic_set(lowered, False)
    result = abi.cuptiActivityEnable(<abi.CUpti_ActivityKind>kind)
    atomic_set(&closed, False)
    is_keeper = was_keeper
    pthread_mutex_unlock(&keeping)
    return result


cdef bint gate_isolate(size_t* in_use) noexcept nogil:
    """At a launch's entry: step back out and close the gate, to disable kinds before it goes on.

    That goes ahead even if others stay inside: it may deadlock, but the launch would crash. False
    if the gate is not in use.
    """
    gate_pass(in_use, False)
    close_gate()
    if not atomic_get(in_use):
        return False
    wait_until_alone(NULL, NULL, 0, LAUNCH_PATIENCE_NS)
    return True


cdef void gate_rejoin(size_t* in_use) noexcept nogil:
    """Undo `gate_isolate`. A start may enable the kinds again before this returns."""
    open_gate()
    gate_pass(in_use, True)


cdef void gate_retire(size_t* in_use) noexcept nogil:
    """Clear the flag once no launch is isolated. Then none sleeps in a callback again."""
    pthread_mutex_lock(&keeping)
    atomic_set(in_use, False)
    pthread_mutex_unlock(&keeping)


cdef void close_gate() noexcept nogil:
    global is_keeper
    pthread_mutex_lock(&keeping)
    is_keeper = True
    atomic_set(&closed, True)


cdef void open_gate() noexcept nogil:
    atomic_set(&closed, False)
    let_through()
    pthread_mutex_unlock(&keeping)


cdef void gate_pause(int64_t patience_ns) noexcept nogil:
    """Hold new calls until `gate_resume`, and wait for those in progress."""
    global is_keeper
    is_keeper = True
    atomic_set(&paused_until, steady() + patience_ns + LONGEST_PAUSE_NS)
    wait_until_alone(NULL, NULL, 0, patience_ns)
    atomic_set(&paused_until, steady() + LONGEST_PAUSE_NS)


cdef void gate_resume() noexcept nogil:
    atomic_set(&paused_until, 0)
    let_through()


cdef bint is_paused() noexcept nogil:
    cdef int64_t until = atomic_get(&paused_until)
    return until and steady() < until


cdef bint wait_until_alone(
    IsBusy is_busy, void* argument, int64_t quiet_ns, int64_t patience_ns
) noexcept nogil:
    cdef int64_t began = steady(), last_busy = began
    cdef bint alone = False
    while not alone and steady() - began <= patience_ns:
        alone = not has_company()
        if not alone:
            last_busy = steady()
        if not alone or atomic_get(&held):
            quiet_ns = max(quiet_ns, STRAGGLER_NS)
        if alone and is_busy and is_busy(argument):
            last_busy = steady()
            abi.cuptiActivityFlushAll(0)
            alone = not is_busy(argument)
        alone = alone and steady() - last_busy >= quiet_ns
        if not alone:
            usleep(POLL_US)
    return alone


cdef void let_through() noexcept nogil:
    global is_keeper
    while atomic_get(&held):  # They are inside CUPTI, which the caller may be about to leave.
        usleep(POLL_US)
    is_keeper = False


cdef bint has_company() noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef bint found = inside != 0
    pthread_mutex_unlock(&lock)
    return found


cdef void set_up() noexcept nogil:
    """At import, and in a forked child, where nobody is left to open the gate."""
    global closed, held, paused_until
    closed = held = paused_until = 0
    pthread_mutex_init(&keeping, NULL)
    pthread_mutex_init(&lock, NULL)


set_up()
pthread_atfork(NULL, NULL, set_up)
