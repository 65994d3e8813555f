"""The remedy for `Quirk.STALE_NAMES`.

The launch callback has a kernel's right name. It is noted here by correlation id, and the decoder
prefers it to the one in the record.
"""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset, strcmp, strlen

from cuda_monitor._native.system cimport (
    atomic_get,
    atomic_set,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
)


cdef enum:
    # A launch's name is kept for so many API calls: several flushes' worth.
    RECENT_CALLS = 1 << 19
    NAME_SLOTS = 1 << 16
    NAME_BYTES = 32 << 20


cdef struct NameSlot:
    const char* address
    size_t copy


# These take memory only where they are touched.
cdef size_t recent[RECENT_CALLS]  # A correlation id in the high half, an offset in the low.
cdef NameSlot slots[NAME_SLOTS]
cdef char copies[NAME_BYTES]
cdef size_t slots_used, copies_used = 1, users
cdef bint has_noted
cdef pthread_mutex_t lock
pthread_mutex_init(&lock, NULL)


cdef void begin_using_names() noexcept nogil:
    global users
    pthread_mutex_lock(&lock)
    users += 1
    pthread_mutex_unlock(&lock)


cdef void end_using_names() noexcept nogil:
    """The last user forgets them, since correlation ids start again if CUPTI is finalized."""
    global users, has_noted, slots_used, copies_used
    pthread_mutex_lock(&lock)
    users -= 1
    if has_noted and not users:
        memset(recent, 0, sizeof(recent))
        memset(slots, 0, sizeof(slots))
        has_noted, slots_used, copies_used = False, 0, 1
    pthread_mutex_unlock(&lock)


cdef void note_name(uint32_t correlation_id, const char* name) noexcept nogil:
    global has_noted
    if name == NULL:
        return
    pthread_mutex_lock(&lock)
    has_noted = True
    cdef size_t copy = lasting_copy(name)
    atomic_set(&recent[correlation_id % RECENT_CALLS], <size_t>correlation_id << 32 | copy)
    pthread_mutex_unlock(&lock)


cdef size_t lasting_copy(const char* name) noexcept nogil:
    """The offset in `copies` of a name, which outlives its module there. 0 if there is no room."""
    global slots_used, copies_used
    cdef size_t index = (<uint64_t>name * 0x9E3779B97F4A7C15ULL >> 32) % NAME_SLOTS, size
    while slots[index].address and slots[index].address != name:
        index = (index + 1) % NAME_SLOTS
    if slots[index].address and strcmp(copies + slots[index].copy, name) == 0:
        return slots[index].copy
    size = strlen(name) + 1
    if copies_used + size > NAME_BYTES or slots_used > NAME_SLOTS // 2:
        return 0
    slots_used += slots[index].address == NULL
    slots[index] = NameSlot(name, copies_used)
    memcpy(copies + copies_used, name, size)
    copies_used += size
    return slots[index].copy


cdef const char* launched_name(uint32_t correlation_id) noexcept nogil:
    """The name that was noted for a launch, or null."""
    cdef size_t entry = atomic_get(&recent[correlation_id % RECENT_CALLS])
    return copies + <uint32_t>entry if entry >> 32 == correlation_id and <uint32_t>entry else NULL


NOTE_NAME = <size_t>note_name
