cdef void keep_steady(const char* library) noexcept
