from libc.stdint cimport uint32_t, uint64_t


cdef enum:
    ID_BITS = 20


# What a node adds to its parent, and what its two values then mean.
cpdef enum NodeKind:
    INSTRUCTION  # A code object's description, and the index of an instruction in it.
    MODULE  # The name of a module that is being called.
    BACKWARD  # The forward operation's node, and that of the call before it if it made none itself.
    UNMATCHED_BACKWARD  # The node of the last call on the thread that made the forward pass.
    SCOPE  # A name.
    OPERATOR  # A name, and the packed inputs.
    LINE  # A file and function, and a line. Python adds these, and the next kind.
    VARIANT  # A text that tells this origin from others with the same stack.


# Details run out of room first, so that ever new shapes or scope names cannot crowd out stacks.
cdef enum Priority:
    DETAIL = 1
    STACK = 2
    RESOLVED = 4


# One lock guards all the state of this folder. Its holder never waits for anything else.
cdef void lock() noexcept nogil
cdef void unlock() noexcept nogil

# These need the lock, and give 0 if there is no more room.
cdef uint32_t child(
    uint32_t parent, NodeKind kind, uint32_t first, uint32_t second, Priority priority
) noexcept nogil
cdef uint32_t intern_text(const void* data, size_t size, Priority priority) noexcept nogil

# These need no lock. The first gives all the nodes, by id, and the second null past the last text.
cdef const uint64_t* node_keys(size_t* count) noexcept nogil
cdef const char* text_with_id(size_t text_id, size_t* size) noexcept nogil
