"""Interning of C strings without the GIL, and demangling."""

from libc.stdint cimport uint8_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcmp, memcpy, memset, strlen
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

from cuda_monitor._native.buffers.memory cimport block_extend, block_take
from cuda_monitor._native.system cimport load32, load64, store32

cdef enum:
    HEADER = 8

ctypedef char* (*Demangler)(const char*, char*, size_t*, int*) noexcept nogil
cdef Demangler demangler


cdef int64_t intern(StringTable* table, Budget budget, const char* text) noexcept nogil:
    """The id of `text`: 0 if it is null or empty, -1 if there is no room for it."""
    cdef size_t length = strlen(text) if text else 0
    cdef size_t* slot
    cdef uint8_t* entry
    if length == 0:
        return 0
    if 2 * table.count * sizeof(size_t) >= table.slots.used and not rehash(table, budget):
        return -1
    slot = find(table, <const uint8_t*>text, length)
    if slot[0] == 0:
        if not block_extend(&table.text, budget, HEADER + length):
            return -1
        table.count += 1
        entry = table.text.data + table.text.used
        store32(entry, table.count)
        store32(entry + 4, length)
        memcpy(entry + HEADER, text, length)
        slot[0] = table.text.used + 1
        table.text.used += HEADER + length
    return load32(table.text.data + slot[0] - 1)


cdef size_t* find(StringTable* table, const uint8_t* text, size_t length) noexcept nogil:
    """The slot that holds `text`, or the free one where it belongs."""
    cdef size_t* slots = <size_t*>table.slots.data
    cdef size_t mask = table.slots.used // sizeof(size_t) - 1
    cdef size_t index = digest(text, length) & mask
    cdef const uint8_t* entry
    while slots[index]:
        entry = table.text.data + slots[index] - 1
        if load32(entry + 4) == length and memcmp(entry + HEADER, text, length) == 0:
            break
        index = (index + 1) & mask
    return &slots[index]


cdef uint64_t digest(const uint8_t* text, size_t length) noexcept nogil:
    cdef uint64_t state = length, word
    cdef size_t i = 0
    while i < length:
        word = 0
        if length - i >= 8:
            word = load64(text + i)
        else:
            memcpy(&word, text + i, length - i)
        state = (state ^ word) * 0x9E3779B97F4A7C15ULL
        state ^= state >> 32
        i += 8
    return state


cdef bint rehash(StringTable* table, Budget budget) noexcept nogil:
    cdef size_t more = max(table.slots.used, 32 * sizeof(size_t)), offset = 0, length
    if not block_extend(&table.slots, budget, more):
        return False
    table.slots.used += more
    memset(table.slots.data, 0, table.slots.used)
    while offset < table.text.used:
        length = load32(table.text.data + offset + 4)
        find(table, table.text.data + offset + HEADER, length)[0] = offset + 1
        offset += HEADER + length
    return True


cdef list strings_take(StringTable* table, Budget budget):
    """Every string as bytes, by id. Leaves the table empty."""
    cdef list found = [b""]
    cdef size_t offset = 0, length
    while offset < table.text.used:
        length = load32(table.text.data + offset + 4)
        found.append((<char*>table.text.data + offset + HEADER)[:length])
        offset += HEADER + length
    block_take(&table.text, budget)
    block_take(&table.slots, budget)
    table.count = 0
    return found


def readable(bytes raw):
    """The text of a name from CUPTI: demangled, with bytes that are not UTF-8 escaped."""
    global demangler
    cdef char* result
    cdef void* library
    if raw.startswith(b"_Z"):
        if demangler == NULL:
            library = dlopen("libstdc++.so.6", RTLD_LAZY)
            demangler = <Demangler>dlsym(library, "__cxa_demangle") if library else NULL
        result = demangler(raw, NULL, NULL, NULL) if demangler else NULL
        if result:
            raw = result
            free(result)
    return raw.decode("utf-8", "backslashreplace")
