from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t, uintptr_t

cdef extern from "<link.h>" nogil:
    enum: PF_X
    enum: PT_LOAD, PT_DYNAMIC, PT_GNU_RELRO, DT_NULL, DT_JMPREL, DT_PLTRELSZ, DT_SYMTAB, DT_STRTAB
    ctypedef struct Elf64_Phdr:
        uint32_t p_type
        uint32_t p_flags
        uint64_t p_vaddr
        uint64_t p_memsz
    ctypedef struct Elf64_Dyn:
        int64_t d_tag
        uint64_t value "d_un.d_val"
    ctypedef struct Elf64_Rela:
        uint64_t r_offset
        uint64_t r_info
    ctypedef struct Elf64_Sym:
        uint32_t st_name
    struct dl_phdr_info:
        uintptr_t dlpi_addr
        const char* dlpi_name
        const Elf64_Phdr* dlpi_phdr
        uint16_t dlpi_phnum
    uint64_t ELF64_R_SYM(uint64_t)
    int dl_iterate_phdr(int (*visit)(dl_phdr_info*, size_t, void*) noexcept nogil, void*)


cdef struct Redirection:
    const char* function
    void* target


cdef size_t redirect_imports(
    const char* library, void* provider, const Redirection* redirections, size_t count
) noexcept nogil
