/* Leaves a Python process that has the package to its agent, which records much more.
 *
 * The agent is started from within `cuInit`, while other threads' CUDA calls wait for that to end.
 * One of them may hold the GIL meanwhile, so this thread neither waits for the GIL nor gives it up,
 * unless it is Python's only one. */
#include <Python.h> /* For its declarations only. The process may have any Python, or none. */

#include "injection.h"

#include <sys/syscall.h>

#define PYTHON(function, ...) ((__typeof__(&function))dlsym(RTLD_DEFAULT, #function))(__VA_ARGS__)
#define TRIGGERS "_cuda_monitor_triggers"
#define AGENT_PATIENCE_NS (10000 * MS)

/* The values of `claim`, as in `_cuda_monitor_triggers/injection.py`. */
enum { UNCLAIMED, BY_TRIGGER, BY_AGENT, BY_LIBRARY };

static atomic_int claim;
static sem_t has_run, has_run_early;
static unsigned long caller; /* The thread that is in `cuInit`, as Python numbers it. */

/* The agent calls this. False if it is too late, as the library has the process. */
EXPORTED int cuda_monitor_claim(int wanted) {
    int state = claim;
    while (state != BY_LIBRARY && !atomic_compare_exchange_weak(&claim, &state, wanted)) {}
    return state != BY_LIBRARY;
}

static bool has_recent_python(void) {
    /* `Py_Version` came with 3.11, the oldest Python that can have the package. */
    return dlsym(RTLD_DEFAULT, "Py_Version") && PYTHON(Py_IsInitialized);
}

static bool is_only_python_thread(void) {
    PyThreadState *own = PYTHON(PyGILState_GetThisThreadState);
    return own && PYTHON(PyInterpreterState_ThreadHead, PYTHON(PyInterpreterState_Main)) == own &&
           !PYTHON(PyThreadState_Next, own);
}

/* An error means that the package cannot be imported. What Ctrl-C raised is the program's. */
static void clear_error(void) {
    PyObject *type = PYTHON(PyErr_Occurred), **ordinary = dlsym(RTLD_DEFAULT, "PyExc_Exception");
    if (type && !PYTHON(PyErr_ExceptionMatches, *ordinary))
        PYTHON(PyThreadState_SetAsyncExc, (unsigned long)pthread_self(), type);
    PYTHON(PyErr_Clear);
}

static void call_triggers(const char *function) {
    PyGILState_STATE state = PYTHON(PyGILState_Ensure);
    /* `sitecustomize` has loaded the triggers, unless Python was started with `-I` or the like. */
    PyObject *triggers = PYTHON(PyDict_GetItemString, PYTHON(PyImport_GetModuleDict), TRIGGERS);
    if (!triggers)
        triggers = PYTHON(PyImport_ImportModule, "cuda_monitor.cli.agent.bootstrap." TRIGGERS);
    if (triggers) PYTHON(PyObject_CallMethod, triggers, function, "k", caller);
    clear_error();
    PYTHON(PyGILState_Release, state);
}

static void *start_agent(void *unused) {
    call_triggers("start_within_driver");
    sem_post(&has_run);
    return NULL;
}

static void *start_agent_early(void *unused) {
    call_triggers("start_after_driver");
    return NULL;
}

static void *start_agent_early_and_tell(void *unused) {
    start_agent_early(NULL);
    sem_post(&has_run_early);
    return NULL;
}

/* Call without the GIL. The caller runs no Python meanwhile, so its signal handlers run afterwards,
 * and what they raise reaches the program. */
EXPORTED void cuda_monitor_start_early(void) {
    caller = pthread_self();
    if (start_thread(start_agent_early_and_tell)) wait_for(&has_run_early, AGENT_PATIENCE_NS);
}

static int on_return_to_python(void *unused) {
    if (claim == BY_TRIGGER) {
        PyThreadState *state = PYTHON(PyEval_SaveThread);
        cuda_monitor_start_early();
        PYTHON(PyEval_RestoreThread, state);
    }
    return 0;
}

bool is_left_to_python(bool is_nvtx) {
    if ((claim == UNCLAIMED || (claim == BY_TRIGGER && !is_nvtx)) && has_recent_python()) {
        caller = pthread_self();
        sem_init(&has_run, 0, 0);
        if (is_only_python_thread()) start_agent(NULL);
        else if (!PYTHON(PyGILState_Check) && start_thread(start_agent))
            wait_for(&has_run, AGENT_PATIENCE_NS);
        /* Python makes a pending call before the next line, but only on its main thread. */
        if (claim == BY_TRIGGER && !is_nvtx) {
            sem_init(&has_run_early, 0, 0);
            if (syscall(SYS_gettid) != getpid()) start_thread(start_agent_early);
            else PYTHON(Py_AddPendingCall, on_return_to_python, NULL);
        }
    }
    atomic_compare_exchange_strong(&claim, &(int){UNCLAIMED}, BY_LIBRARY);
    return claim != BY_LIBRARY;
}
