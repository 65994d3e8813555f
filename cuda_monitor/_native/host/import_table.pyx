"""Points a loaded library's calls to another library's functions at functions of ours.

A library makes such calls through a table of addresses, which the dynamic linker fills in. Only
that table changes here: no code is patched, and no other library is affected.
"""

from libc.string cimport strcmp, strrchr
from posix.dlfcn cimport dlsym
from posix.mman cimport PROT_READ, PROT_WRITE, mprotect

from cuda_monitor._native.system cimport atomic_set

cdef extern from "<unistd.h>" nogil:
    int getpagesize()


cdef size_t redirect_imports(
    const char* library, void* provider, const Redirection* redirections, size_t count
) noexcept nogil:
    """Redirect the calls that the library of this file name makes to `provider`, a `dlopen` handle.

    If that is null, they are redirected whoever provides them.

    Returns how many functions were redirected: none if it is not loaded, or uses another provider.
    """
    cdef dl_phdr_info found
    found.dlpi_name = library
    if not dl_iterate_phdr(find_library, &found):
        return 0
    cdef const Elf64_Rela* imports = <const Elf64_Rela*>dynamic_address(&found, DT_JMPREL)
    cdef const Elf64_Sym* symbols = <const Elf64_Sym*>dynamic_address(&found, DT_SYMTAB)
    cdef const char* names = <const char*>dynamic_address(&found, DT_STRTAB)
    cdef size_t redirected = 0, i, j
    cdef size_t* slot
    cdef const char* name
    for i in range(dynamic_value(&found, DT_PLTRELSZ) // sizeof(Elf64_Rela)):
        name = names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name
        slot = <size_t*>(found.dlpi_addr + imports[i].r_offset)
        for j in range(count):
            if name[0] != redirections[j].function[0] or strcmp(name, redirections[j].function):
                continue
            # Until its first call, a lazily bound slot points back into the library itself.
            is_unbound = is_in(&found, PT_LOAD, slot[0])
            if provider == NULL or is_unbound or slot[0] == <size_t>dlsym(provider, name):
                redirected += write_slot(&found, slot, <size_t>redirections[j].target)
    return redirected


cdef int find_library(dl_phdr_info* candidate, size_t size, void* argument) noexcept nogil:
    cdef dl_phdr_info* wanted = <dl_phdr_info*>argument
    cdef const char* slash = strrchr(candidate.dlpi_name, c"/")
    if slash == NULL or strcmp(slash + 1, wanted.dlpi_name):
        return False
    wanted.dlpi_addr = candidate.dlpi_addr
    wanted.dlpi_phdr, wanted.dlpi_phnum = candidate.dlpi_phdr, candidate.dlpi_phnum
    return True


cdef uint64_t dynamic_value(const dl_phdr_info* library, int64_t tag) noexcept nogil:
    """The value of an entry in the library's dynamic section, or 0."""
    cdef const Elf64_Dyn* entry
    cdef size_t i
    for i in range(library.dlpi_phnum):
        if library.dlpi_phdr[i].p_type == PT_DYNAMIC:
            entry = <const Elf64_Dyn*>(library.dlpi_addr + library.dlpi_phdr[i].p_vaddr)
            while entry.d_tag != DT_NULL:
                if entry.d_tag == tag:
                    return entry.value
                entry += 1
    return 0


cdef uintptr_t dynamic_address(const dl_phdr_info* library, int64_t tag) noexcept nogil:
    """glibc has made these entries absolute, and other C libraries have not."""
    cdef uint64_t value = dynamic_value(library, tag)
    return value if value >= library.dlpi_addr else library.dlpi_addr + value


cdef bint is_in(const dl_phdr_info* library, uint32_t segment, uintptr_t address) noexcept nogil:
    cdef const Elf64_Phdr* header
    cdef size_t i
    for i in range(library.dlpi_phnum):
        header = &library.dlpi_phdr[i]
        if header.p_type == segment:
            if address - (library.dlpi_addr + header.p_vaddr) < header.p_memsz:
                return True
    return False


cdef bint write_slot(const dl_phdr_info* library, size_t* slot, size_t target) noexcept nogil:
    cdef size_t page_size = getpagesize()
    cdef uintptr_t page = <uintptr_t>slot // page_size * page_size
    # The dynamic linker makes the pages that end within this segment read-only.
    cdef bint is_read_only = is_in(library, PT_GNU_RELRO, page + page_size - 1)
    if is_read_only and mprotect(<void*>page, page_size, PROT_READ | PROT_WRITE):
        return False
    atomic_set(slot, target)
    if is_read_only:
        mprotect(<void*>page, page_size, PROT_READ)
    return True
