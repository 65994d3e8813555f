/* Has the agent save when C code calls `exit`, `_exit` or `exec`, which skip Python's exit handlers.
 *
 * Saving needs the static objects of several libraries, so it has to come before their destructors. */
#include "interpreter.h"

#define SECOND_EXIT_PATIENCE_NS (40000 * MS)
/* A handler runs once, and each thread that calls `exit` has to meet one. */
#define MOST_EXITING_THREADS 64

/* These are how glibc learns of the destructors of C++ objects, and how it runs a library's. */
int __cxa_thread_atexit_impl(void (*destructor)(void *), void *object, void *library);
int __cxa_atexit(void (*destructor)(void *), void *object, void *library);
void __cxa_finalize(void *library);
extern void *__libc_stack_end;

static _Atomic pid_t guarded_process;
static void (*_Atomic put_off_ending)(Ending); /* From `cli/agent/_termination.pyx`. */
static atomic_bool is_exiting;
static __thread bool skips_handlers;

static void wait_without_gil(int64_t nanoseconds) {
    PyThreadState *own = holds_gil() ? PYTHON(PyEval_SaveThread) : NULL;
    for (uint64_t end = now() + nanoseconds; now() < end;) nap(TICK_NS);
    if (own) PYTHON(PyEval_RestoreThread, own);
}

bool has_agent(void) { return guarded_process == getpid(); }

/* But for `EXIT`, this is safe in a signal handler. */
void tell_agent(Ending ending) {
    if (has_agent()) put_off_ending(ending);
}

static void finish_agent(void *unused) {
    if (skips_handlers || !has_agent() || !has_recent_python()) return;
    skips_handlers = true;
    /* The first thread ends the process while any other waits. */
    if (atomic_exchange(&is_exiting, true)) wait_without_gil(SECOND_EXIT_PATIENCE_NS);
    else tell_agent(EXIT);
}

/* In a forked child, the thread that forked has the main one's id, but ends as any other does. */
static bool is_first_thread(void) {
    pthread_attr_t attributes;
    void *stack;
    size_t size;
    if (!is_main_thread() || pthread_getattr_np(pthread_self(), &attributes)) return false;
    pthread_attr_getstack(&attributes, &stack, &size);
    pthread_attr_destroy(&attributes);
    return (uintptr_t)__libc_stack_end - (uintptr_t)stack < size;
}

/* `exit` destroys its thread's own objects before any library's static ones. But only the first
 * thread keeps those objects when it merely ends. */
static int guard_first_thread(void *unused) {
    if (is_first_thread()) __cxa_thread_atexit_impl(finish_agent, NULL, &guarded_process);
    return 0;
}

void guard_python_exit(void) {
    redirect_endings();
    if (is_main_thread()) guard_first_thread(NULL);
    else PYTHON(Py_AddPendingCall, guard_first_thread, NULL);
}

/* Other threads rely on exit handlers. The youngest runs first, so the agent calls this after each
 * save, which may have made static objects. `__cxa_finalize` takes the old ones off the list. */
EXPORTED void cuda_monitor_guard_exit(void (*hook)(Ending)) {
    if (is_exiting) return;
    skips_handlers = true;
    __cxa_finalize(&guarded_process);
    skips_handlers = false;
    put_off_ending = hook;
    guarded_process = getpid();
    for (int i = 0; i < MOST_EXITING_THREADS; i++)
        __cxa_atexit(finish_agent, NULL, &guarded_process);
}
