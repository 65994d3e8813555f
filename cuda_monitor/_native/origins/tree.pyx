# distutils: language = c++
"""The process's one tree of origins. A node's id stands for the whole path that leads to it.

Nodes and texts are never changed or removed, so their ids hold in every batch. Their number is
limited instead.
"""

from cython.operator cimport dereference
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from libcpp.unordered_map cimport unordered_map

from cuda_monitor._native.origins.containers cimport put
from cuda_monitor._native.system cimport (
    atomic_get,
    atomic_set,
    pthread_atfork,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
)

cdef extern from "<string_view>" namespace "std" nogil:
    cdef cppclass string_view:
        string_view()
        string_view(const char*, size_t)
        const char* data()
        size_t size()


cdef enum:
    MOST_IDS = 1 << ID_BITS
    ID_MASK = MOST_IDS - 1
    KIND_BITS = 3
    MOST_SECOND = (1 << (ID_BITS + 1)) - 1
    MOST_TEXT_BYTES = 64 << 20


cdef struct Text:
    const char* data
    size_t size


cdef pthread_mutex_t mutex
cdef uint64_t nodes[MOST_IDS]
cdef Text texts[MOST_IDS]
cdef size_t node_count = 1, text_count = 1, text_bytes = 0
cdef size_t refusals[RESOLVED + 1]
# These are never destroyed, since other threads may launch while the process exits.
cdef unordered_map[uint64_t, uint32_t]* node_ids = new unordered_map[uint64_t, uint32_t]()
cdef unordered_map[string_view, uint32_t]* text_ids = new unordered_map[string_view, uint32_t]()


cdef void lock() noexcept nogil:
    pthread_mutex_lock(&mutex)


cdef void unlock() noexcept nogil:
    pthread_mutex_unlock(&mutex)


cdef uint32_t child(
    uint32_t parent, NodeKind kind, uint32_t first, uint32_t second, Priority priority
) noexcept nogil:
    cdef uint64_t key = min(second, <uint32_t>MOST_SECOND)
    key = ((key << ID_BITS | first) << ID_BITS | parent) << KIND_BITS | <uint64_t>kind
    found = node_ids.find(key)
    if found != node_ids.end():
        return dereference(found).second
    cdef uint32_t node = node_count
    if node >= share(MOST_IDS, priority) or not put(node_ids[0], key, node):
        return refuse(priority)
    nodes[node] = key
    atomic_set(&node_count, node + 1)
    return node


cdef uint32_t intern_text(const void* data, size_t size, Priority priority) noexcept nogil:
    global text_bytes
    if not size:
        return 0
    found = text_ids.find(string_view(<const char*>data, size))
    if found != text_ids.end():
        return dereference(found).second
    cdef uint32_t text = text_count
    if text >= share(MOST_IDS, priority) or text_bytes + size > share(MOST_TEXT_BYTES, priority):
        return refuse(priority)
    cdef char* copy = <char*>malloc(size)
    if copy:
        memcpy(copy, data, size)
    if copy == NULL or not put(text_ids[0], string_view(copy, size), text):
        free(copy)
        return refuse(priority)
    texts[text] = Text(copy, size)
    text_bytes += size
    atomic_set(&text_count, text + 1)
    return text


cdef const uint64_t* node_keys(size_t* count) noexcept nogil:
    count[0] = atomic_get(&node_count)
    return nodes


cdef const char* text_with_id(size_t text_id, size_t* size) noexcept nogil:
    if text_id >= atomic_get(&text_count):
        return NULL
    size[0] = texts[text_id].size
    return texts[text_id].data


cdef inline size_t share(size_t whole, Priority priority) noexcept nogil:
    return whole // <size_t>RESOLVED * <size_t>priority


cdef uint32_t refuse(Priority priority) noexcept nogil:
    atomic_set(&refusals[<size_t>priority], refusals[<size_t>priority] + 1)
    return 0


def refused():
    """How often there was no room: for a scope or a shape, and for a frame."""
    cdef size_t frames = atomic_get(&refusals[<size_t>STACK])
    return atomic_get(&refusals[<size_t>DETAIL]), frames + atomic_get(&refusals[<size_t>RESOLVED])


def describe(uint32_t node):
    """A node's parent, its kind, and its two values."""
    if not 0 < node < atomic_get(&node_count):
        raise IndexError(node)
    return unpack(nodes[node])


def unpack(uint64_t key):
    """As `describe`, for a node as `node_keys` has it."""
    cdef uint64_t kind = key & ((1 << KIND_BITS) - 1)
    key >>= KIND_BITS
    return key & ID_MASK, kind, key >> ID_BITS & ID_MASK, key >> 2 * ID_BITS


def text(uint32_t text_id):
    """The bytes with this id."""
    if not 0 < text_id < atomic_get(&text_count):
        return b""
    return texts[text_id].data[:texts[text_id].size]


def add_text(bytes data not None):
    """The id of these bytes, or 0 if there is no room."""
    lock()
    cdef uint32_t text_id = intern_text(<const char*>data, len(data), RESOLVED)
    unlock()
    return text_id


def add_node(uint32_t parent, NodeKind kind, bytes data not None, uint32_t second=0):
    """The id of the child whose first value is this text, or 0 if there is no room."""
    cdef uint32_t text_id = add_text(data)
    return add_child(parent, kind, text_id, second) if text_id else 0


def add_child(uint32_t parent, NodeKind kind, uint32_t first, uint32_t second):
    """The id of the child with these values, or 0 if there is no room."""
    lock()
    cdef uint32_t node = child(parent & ID_MASK, kind, first & ID_MASK, second, RESOLVED)
    unlock()
    return node


pthread_mutex_init(&mutex, NULL)
pthread_atfork(lock, unlock, unlock)
