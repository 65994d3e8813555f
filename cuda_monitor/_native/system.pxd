from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

ctypedef void (*ForkHandler)() noexcept nogil

cdef extern from "cuda_monitor/_native/system.h" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass

    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_broadcast(pthread_cond_t*)
    int pthread_join(pthread_t, void**)
    int pthread_detach(pthread_t)
    int pthread_atfork(ForkHandler before, ForkHandler in_parent, ForkHandler in_child)
    int start_thread "cm_start_thread" (pthread_t*, void* (*run)(void*) noexcept nogil, void*)

    int64_t read_clock "cm_read_clock" (int)
    int64_t steady "cm_steady" ()

    void move16 "cm_move16" (uint8_t* to, const uint8_t* source, const uint8_t* mask)
    uint32_t load32 "cm_load32" (const uint8_t*)
    uint64_t load64 "cm_load64" (const uint8_t*)
    void store32 "cm_store32" (uint8_t*, uint32_t)
    size_t atomic_get "cm_atomic_get" (size_t*)
    void atomic_set "cm_atomic_set" (size_t*, size_t)
    size_t atomic_add "cm_atomic_add" (size_t*, size_t)
    uint64_t peek "cm_peek" (const uint8_t*, size_t)
    void copy_racing "cm_copy_racing" (uint8_t* to, const uint8_t* source, size_t size)
    void prefetch_to_write "cm_prefetch_to_write" (const uint8_t*)
    void prefault "cm_prefault" (uint8_t*, size_t)
    void prefer_huge_pages "cm_prefer_huge_pages" (uint8_t*, size_t)
