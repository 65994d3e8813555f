cdef struct Redirection:
    const char* function
    void* target


cdef size_t redirect_imports(
    const char* library, void* provider, const Redirection* redirections, size_t count
) noexcept nogil
