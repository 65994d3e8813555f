/* Time, threads, memory and the signals that a write can raise. */
#include "injection.h"

#include <sys/mman.h>

/* The clock of `_native/host/clock.pyx`, with the offset that it has in `run`. */
uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_BOOTTIME, &time);
    return time.tv_sec * 1000 * MS + time.tv_nsec + plan.boot_time;
}

/* Sleeps for less than a second. */
void nap(int64_t nanoseconds) { nanosleep(&(struct timespec){0, nanoseconds}, NULL); }

/* False if the time ran out. */
bool wait_for(sem_t *semaphore, int64_t nanoseconds) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    nanoseconds += time.tv_nsec;
    time = (struct timespec){time.tv_sec + nanoseconds / (1000 * MS), nanoseconds % (1000 * MS)};
    while (sem_timedwait(semaphore, &time))
        if (errno != EINTR) return false;
    return true;
}

/* The thread takes no signal: those are the program's. */
bool start_thread(void *(*task)(void *), void *argument) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, task, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_detach(thread);
    return !error;
}

bool is_main_thread(void) { return syscall(SYS_gettid) == getpid(); }

/* Zeroed address space, which takes memory only where it is touched. Null if there is none. */
void *reserve(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

static sigset_t write_signals(void) {
    sigset_t raised;
    sigemptyset(&raised);
    sigaddset(&raised, SIGPIPE);
    sigaddset(&raised, SIGXFSZ);
    return raised;
}

/* A write that fails can raise one of two signals, which would end the program. */
sigset_t hold_write_signals(void) {
    sigset_t raised = write_signals(), before;
    pthread_sigmask(SIG_BLOCK, &raised, &before);
    return before;
}

void discard_write_signals(sigset_t before) {
    sigset_t raised = write_signals();
    while (sigtimedwait(&raised, NULL, &(struct timespec){}) > 0) {}
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
