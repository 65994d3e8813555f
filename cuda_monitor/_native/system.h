/* What Cython cannot say: vector moves, atomics, and reads that race on purpose. */
#ifndef CUDA_MONITOR_SYSTEM_H
#define CUDA_MONITOR_SYSTEM_H

#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef uint64_t cm_vector __attribute__((vector_size(16)));

static inline void cm_move16(uint8_t *to, const uint8_t *from, const uint8_t *mask) {
    cm_vector value, keep;
    memcpy(&value, from, 16);
    memcpy(&keep, mask, 16);
    value &= keep;
    memcpy(to, &value, 16);
}

static inline uint32_t cm_load32(const uint8_t *from) {
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline uint64_t cm_load64(const uint8_t *from) {
    uint64_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline void cm_store32(uint8_t *to, uint32_t value) { memcpy(to, &value, sizeof value); }

static inline size_t cm_atomic_get(size_t *at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }

static inline void cm_atomic_set(size_t *at, size_t value) {
    __atomic_store_n(at, value, __ATOMIC_RELEASE);
}

static inline size_t cm_atomic_add(size_t *at, size_t amount) {
    return __atomic_add_fetch(at, amount, __ATOMIC_SEQ_CST);
}

/* A checksum of memory that CUPTI may be writing. Only whether it is 0, or changes, is used. */
__attribute__((no_sanitize_thread, unused))
static uint64_t cm_peek(const uint8_t *from, size_t size) {
    const volatile uint64_t *words = (const volatile uint64_t *)from;
    uint64_t sum = 0;
    for (size_t i = 0; i < size / 8; i++) sum = sum * 31 + words[i];
    return sum;
}

/* Copies whole words of such memory, in order. */
__attribute__((no_sanitize_thread, unused))
static void cm_copy_racing(uint8_t *to, const uint8_t *from, size_t size) {
    const volatile uint32_t *words = (const volatile uint32_t *)from;
    for (size_t i = 0; i < size / 4; i++) cm_store32(to + 4 * i, words[i]);
}

/* Any address will do. For x86-64, compilers ask only for a copy to read unless told the CPU. */
static inline void cm_prefetch_to_write(const uint8_t *at) {
#ifdef __x86_64__
    __asm__ volatile("prefetchw (%0)" : : "r"(at));
#else
    __builtin_prefetch(at, 1);
#endif
}

/* Faulting pages in with one call is much cheaper than one fault each. Older kernels refuse. */
static inline void cm_prefault(uint8_t *from, size_t size) {
#ifdef MADV_POPULATE_WRITE
    uintptr_t offset = (uintptr_t)from % (uintptr_t)getpagesize();
    madvise(from - offset, size + offset, MADV_POPULATE_WRITE);
#endif
}

static inline void cm_prefer_huge_pages(uint8_t *mapping, size_t size) {
    madvise(mapping, size, MADV_HUGEPAGE);
}

/* In nanoseconds, or -1 if there is no such clock. */
static inline int64_t cm_read_clock(clockid_t clock) {
    struct timespec time;
    return clock_gettime(clock, &time) ? -1 : time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static inline int64_t cm_steady(void) { return cm_read_clock(CLOCK_MONOTONIC); }

/* A thread that takes none of the program's signals. A fault in it still reaches faulthandler. */
static inline int cm_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_setname_np(*thread, "cuda-monitor");
    return error;
}

#endif
