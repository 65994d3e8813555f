/* Asks the process's Python about its threads, and has it run the triggers' functions. */
#include "interpreter.h"

#define TRIGGERS "_cuda_monitor_triggers"
#define PROBE_PATIENCE_NS (2000 * MS)

/* What a thread of ours does for a thread that waits. */
typedef struct {
    const char *function; /* One of the triggers'. Without it, the GIL is only taken. */
    unsigned long caller; /* The thread that waits, as Python numbers it. */
    sem_t is_done;
} Errand;

bool has_recent_python(void) {
    /* `Py_Version` came with 3.11, the oldest Python that can have the package. */
    return dlsym(RTLD_DEFAULT, "Py_Version") && PYTHON(Py_IsInitialized);
}

bool is_only_python_thread(void) {
    PyThreadState *own = PYTHON(PyGILState_GetThisThreadState);
    return own && PYTHON(PyInterpreterState_ThreadHead, PYTHON(PyInterpreterState_Main)) == own &&
           !PYTHON(PyThreadState_Next, own);
}

/* `PyGILState_Check` always says so once a subinterpreter has been made. */
bool holds_gil(void) {
    PyThreadState *(*running)(void) = dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked");
    if (!running) running = dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet"); /* Before 3.13. */
    PyThreadState *own = PYTHON(PyGILState_GetThisThreadState);
    return own && running() == own;
}

static void *run_errand(void *argument) {
    Errand *errand = argument;
    if (!has_recent_python()) return NULL; /* It has ended meanwhile. */
    PyGILState_STATE state = PYTHON(PyGILState_Ensure);
    if (errand->function) {
        /* `sitecustomize` has loaded the triggers, unless Python was given `-I` or the like. */
        PyObject *triggers = PYTHON(PyDict_GetItemString, PYTHON(PyImport_GetModuleDict), TRIGGERS);
        if (!triggers)
            triggers = PYTHON(PyImport_ImportModule, "cuda_monitor.cli.agent.bootstrap." TRIGGERS);
        if (triggers) PYTHON(PyObject_CallMethod, triggers, errand->function, "k", errand->caller);
        PYTHON(PyErr_Clear); /* The package cannot be imported. */
    }
    PYTHON(PyGILState_Release, state);
    sem_post(&errand->is_done);
    return NULL;
}

/* Call without the GIL. The caller runs no Python meanwhile, so its signal handlers run afterwards,
 * and what they raise reaches the program. False if the errand has not ended in time. */
bool send_errand(const char *function, int64_t patience) {
    Errand *errand = malloc(sizeof *errand);
    if (!errand) return false;
    *errand = (Errand){function, pthread_self()};
    sem_init(&errand->is_done, 0, 0);
    bool has_started = start_thread(run_errand, errand);
    if (has_started && !wait_for(&errand->is_done, patience)) return false; /* It is still used. */
    free(errand);
    return has_started;
}

/* Call without the GIL. A thread that waits for the caller may hold it. And in a library's
 * constructor, the caller holds the loader's lock, which `dlsym` and every extension's import need. */
bool can_send_errands(void) { return send_errand(NULL, PROBE_PATIENCE_NS); }
