/* Has the agent save when C code calls `exit`, which runs none of Python's exit handlers.
 *
 * Saving needs the static objects of several libraries, so it has to come before their destructors. */
#include "interpreter.h"

#include <signal.h>

#define FINISH_PATIENCE_NS (20000 * MS)
/* The main thread is held past the agent's wait for the GPU. But saving may need one of its locks. */
#define HOLD_NS (12000 * MS)
/* A handler runs once, and each thread that calls `exit` has to meet one. */
#define MOST_EXITING_THREADS 64

/* These are how glibc learns of the destructors of C++ objects, and how it runs a library's. */
int __cxa_thread_atexit_impl(void (*destructor)(void *), void *object, void *library);
int __cxa_atexit(void (*destructor)(void *), void *object, void *library);
void __cxa_finalize(void *library);
extern void *__libc_stack_end;

static _Atomic pid_t guarded_process;
static atomic_bool is_exiting;
static __thread bool skips_handlers;

static void wait_without_gil(int64_t nanoseconds) {
    PyThreadState *own = holds_gil() ? PYTHON(PyEval_SaveThread) : NULL;
    for (uint64_t end = now() + nanoseconds; now() < end;) nap(TICK_NS);
    if (own) PYTHON(PyEval_RestoreThread, own);
}

/* Otherwise the program would run on past its `exit`, and might end with another status. */
static int hold_main_thread(void *unused) { return wait_without_gil(HOLD_NS), 0; }

static void tell_of_loss(void) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL); /* A write that fails must not change the status. */
    dprintf(STDERR_FILENO, "cuda-monitor: process %d loses its last records: a thread kept the GIL "
                           "while another called exit\n", getpid());
}

static void finish_agent(void *unused) {
    if (skips_handlers || guarded_process != getpid() || !has_recent_python()) return;
    skips_handlers = true;
    if (atomic_exchange(&is_exiting, true)) { /* The first thread ends the process meanwhile. */
        wait_without_gil(2 * FINISH_PATIENCE_NS);
        return;
    }
    if (!is_main_thread()) PYTHON(Py_AddPendingCall, hold_main_thread, NULL);
    PyThreadState *own = holds_gil() ? PYTHON(PyEval_SaveThread) : NULL;
    if (can_send_errands()) send_errand("finish_agent", FINISH_PATIENCE_NS);
    else tell_of_loss();
    if (own) PYTHON(PyEval_RestoreThread, own);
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
    if (is_main_thread()) guard_first_thread(NULL);
    else PYTHON(Py_AddPendingCall, guard_first_thread, NULL);
}

/* Other threads rely on exit handlers. The youngest runs first, so the agent calls this after each
 * save, which may have made static objects. `__cxa_finalize` takes the old ones off the list. */
EXPORTED void cuda_monitor_guard_exit(void) {
    if (is_exiting) return;
    skips_handlers = true;
    __cxa_finalize(&guarded_process);
    skips_handlers = false;
    guarded_process = getpid();
    for (int i = 0; i < MOST_EXITING_THREADS; i++)
        __cxa_atexit(finish_agent, NULL, &guarded_process);
}
