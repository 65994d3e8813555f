cdef extern from *:
    void __builtin_prefetch(const void *address, int is_write, int locality) noexcept nogil


cdef inline void fetch_ahead(const void *cell) noexcept nogil:
    """In a pass over a column of wide rows, ask for the memory a page further on.

    The processor does that by itself, but stops at the end of each page. Any address will do.
    """
    __builtin_prefetch(<const char *>cell + 4096, 0, 2)
