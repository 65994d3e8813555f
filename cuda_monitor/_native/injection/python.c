/* Leaves a Python process that has the package to its agent, which records much more.
 *
 * The agent is started from within `cuInit` if that is safe. Other threads' CUDA calls wait for it
 * to end, and one of them may hold the GIL meanwhile. So this thread neither waits for the GIL nor
 * gives it up, unless it is Python's only one. Failing that, the agent is started when this thread
 * is back in Python. The library stands in for it then, and whenever Python has other threads. */
#include "interpreter.h"

#define AGENT_PATIENCE_NS (10000 * MS)
#define STANDING_IN_PATIENCE_NS (2000 * MS)

/* The values of `claim`. The first three are as in `_cuda_monitor_triggers/injection.py`. */
enum { UNCLAIMED, BY_TRIGGER, BY_AGENT, BY_LIBRARY, BY_LIBRARY_FOR_NOW };

static atomic_int claim, threads_standing_in;

/* The agent calls this. False if it is too late, as the library has the process for good. */
EXPORTED int cuda_monitor_claim(int wanted) {
    int state = claim, next;
    do {
        next = state == BY_LIBRARY ? state : wanted;
        if (state == BY_LIBRARY_FOR_NOW && wanted != BY_AGENT)
            next = wanted == UNCLAIMED ? BY_LIBRARY : state;
    } while (!atomic_compare_exchange_weak(&claim, &state, next));
    return next != BY_LIBRARY;
}

/* The agent calls this too, before a start that other threads could outrun. A failure is quiet, as
 * whoever records instead will meet it again and report it. */
EXPORTED void cuda_monitor_stand_in(void) {
    if (!has_plan() || !plan.may_hand_over) return;
    threads_standing_in++;
    int state = claim;
    if (state <= BY_TRIGGER && atomic_compare_exchange_strong(&claim, &state, BY_LIBRARY_FOR_NOW)) {
        is_standing_in = record_process(QUIETLY);
        if (!is_standing_in)
            atomic_compare_exchange_strong(&claim, &(int){BY_LIBRARY_FOR_NOW}, state);
    }
    threads_standing_in--;
    /* Another thread may be at it. It can need a lock of this one's, so the wait is bounded. */
    for (uint64_t end = now() + STANDING_IN_PATIENCE_NS; threads_standing_in && now() < end;)
        nap(MS);
}

static int raise_again(void *error) {
    PYTHON(PyErr_SetObject, PYTHON(PyObject_Type, error), error);
    PYTHON(Py_DecRef, error);
    return -1;
}

/* Before Python 3.13, the first thread to import `threading` is taken for the main one, so ours
 * must not be it. What a signal handler raises meanwhile is raised again after `cuInit`. */
static void import_threading(void) {
    if (PYTHON(PyImport_ImportModule, "threading")) return;
    PyObject *type, *error, *traceback;
    PYTHON(PyErr_Fetch, &type, &error, &traceback);
    PYTHON(PyErr_NormalizeException, &type, &error, &traceback);
    /* If it fails a second time, the cause was no signal. */
    if (PYTHON(PyImport_ImportModule, "threading")) PYTHON(Py_AddPendingCall, raise_again, error);
    PYTHON(PyErr_Clear);
}

static bool start_unless_blocked(void) {
    if (!can_send_errands()) return false;
    send_errand("start_within_driver", AGENT_PATIENCE_NS);
    return true;
}

/* False if Python could not be asked. */
static bool start_within_driver(void) {
    if (!is_only_python_thread()) return !holds_gil() && start_unless_blocked();
    PyGILState_STATE state = PYTHON(PyGILState_Ensure);
    import_threading();
    PyThreadState *own = PYTHON(PyEval_SaveThread);
    bool was_asked = start_unless_blocked();
    PYTHON(PyEval_RestoreThread, own);
    PYTHON(PyGILState_Release, state);
    return was_asked;
}

static bool is_start_due(void) { return claim == BY_TRIGGER || claim == BY_LIBRARY_FOR_NOW; }

/* Call without the GIL. */
EXPORTED void cuda_monitor_start_early(int is_before_driver) {
    const char *errand = is_before_driver ? "start_before_driver" : "start_after_driver";
    if (is_start_due() || claim == BY_AGENT) send_errand(errand, AGENT_PATIENCE_NS);
}

/* A monitor calls this without the GIL before it uses CUPTI, which the agent must take first. */
EXPORTED void cuda_monitor_wait_for_agent(void) {
    if (claim == BY_LIBRARY_FOR_NOW || is_standing_in) cuda_monitor_start_early(false);
}

/* The subscription that the agent is to take over, if there is one. */
EXPORTED CUpti_SubscriberHandle cuda_monitor_subscription(void) {
    if (claim != BY_AGENT) return NULL;
    cuda_monitor_stand_in(); /* This only waits, by now. */
    return is_standing_in && recorded_process == getpid() ? subscriber : NULL;
}

static int on_return_to_python(void *unused) {
    if (claim == BY_LIBRARY_FOR_NOW && is_main_thread()) import_threading();
    PyThreadState *own = PYTHON(PyEval_SaveThread);
    if (is_start_due()) cuda_monitor_start_early(false);
    PYTHON(PyEval_RestoreThread, own);
    return 0;
}

static int trace_once(PyObject *unused, PyFrameObject *frame, int event, PyObject *value) {
    PYTHON(PyEval_SetTrace, NULL, NULL);
    return on_return_to_python(NULL);
}

static int profile_once(PyObject *unused, PyFrameObject *frame, int event, PyObject *value) {
    PYTHON(PyEval_SetProfile, NULL, NULL);
    return on_return_to_python(NULL);
}

/* Whether `sys.gettrace` or `sys.getprofile` gives None. This runs no bytecode. */
static bool is_hook_free(const char *getter) {
    PyObject *function = PYTHON(PySys_GetObject, getter);
    PyObject *hook = function ? PYTHON(PyObject_CallNoArgs, function) : NULL;
    PYTHON(PyErr_Clear);
    PYTHON(Py_DecRef, hook);
    return hook == dlsym(RTLD_DEFAULT, "_Py_NoneStruct");
}

/* Has the calling thread wait for the start before its next line of Python, if it can. */
static bool hook_return_to_python(void) {
    if (is_main_thread()) /* Only the main thread makes pending calls. */
        return !PYTHON(Py_AddPendingCall, on_return_to_python, NULL);
    if (!holds_gil()) return false;
    if (is_hook_free("gettrace")) PYTHON(PyEval_SetTrace, trace_once, NULL);
    else if (is_hook_free("getprofile")) PYTHON(PyEval_SetProfile, profile_once, NULL);
    else return false;
    return true;
}

static void start_agent(bool is_nvtx) {
    if (!is_only_python_thread()) cuda_monitor_stand_in(); /* Another could hold the start up. */
    bool was_asked = start_within_driver();
    if (is_nvtx) return;
    if (!was_asked || claim == BY_TRIGGER) cuda_monitor_stand_in();
    if (is_start_due() && !hook_return_to_python()) {
        if (was_asked) send_errand("start_after_driver", 0);
        else PYTHON(Py_AddPendingCall, on_return_to_python, NULL);
    }
}

bool is_left_to_python(bool is_nvtx) {
    if (has_recent_python()) {
        if (!is_nvtx) guard_python_exit();
        if (claim == UNCLAIMED || (is_start_due() && !is_nvtx)) start_agent(is_nvtx);
        /* A native thread waits for a start that is under way. */
        else if (claim == BY_AGENT && !is_nvtx && !has_agent() && !holds_gil())
            start_unless_blocked();
    }
    atomic_compare_exchange_strong(&claim, &(int){UNCLAIMED}, BY_LIBRARY);
    return claim != BY_LIBRARY && !is_standing_in;
}
