/* Points the calls that the program and its libraries make to some functions at ours.
 *
 * A module that is loaded already has their addresses in its table of imports. Any later one, and
 * `dlsym`, gets them from the symbols of the module that defines them. Both are changed. */
#include "injection.h"

#include <sys/mman.h>

typedef struct dl_phdr_info Module;

static const Redirection *redirections;
/* A child that is forked during `dl_iterate_phdr` would inherit the lock which that holds. */
static pthread_mutex_t iterating = PTHREAD_MUTEX_INITIALIZER;

/* The module's segment of this type that holds an address or, for 0, its first. */
static const ElfW(Phdr) *segment_at(const Module *module, uint32_t type, uintptr_t at) {
    for (const ElfW(Phdr) *each = module->dlpi_phdr; each < module->dlpi_phdr + module->dlpi_phnum;
         each++)
        if (each->p_type == type && (!at || at - module->dlpi_addr - each->p_vaddr < each->p_memsz))
            return each;
    return NULL;
}

/* The value of an entry in the module's dynamic section, or 0. */
static uintptr_t dynamic_value(const Module *module, ElfW(Sxword) tag) {
    const ElfW(Phdr) *dynamic = segment_at(module, PT_DYNAMIC, 0);
    if (!dynamic) return 0;
    const ElfW(Dyn) *entry = (void *)(module->dlpi_addr + dynamic->p_vaddr);
    while (entry->d_tag && entry->d_tag != tag) entry++;
    return entry->d_tag ? entry->d_un.d_val : 0;
}

/* Null if there is no such table, or the C library has not made its address absolute. */
static void *dynamic_table(const Module *module, ElfW(Sxword) tag) {
    uintptr_t address = dynamic_value(module, tag);
    return address >= module->dlpi_addr ? (void *)address : NULL;
}

static void write_word(const Module *module, uintptr_t *word, uintptr_t value) {
    size_t size = getpagesize();
    uintptr_t page = (uintptr_t)word / size * size;
    const ElfW(Phdr) *segment = segment_at(module, PT_LOAD, (uintptr_t)word);
    if (!segment || *word == value) return;
    /* The dynamic linker makes the pages that end within the second segment read-only. */
    bool is_writable =
        segment->p_flags & PF_W && !segment_at(module, PT_GNU_RELRO, page + size - 1);
    int rights = PROT_READ | (segment->p_flags & PF_X ? PROT_EXEC : 0);
    if (!is_writable && mprotect((void *)page, size, rights | PROT_WRITE)) return;
    atomic_store((_Atomic uintptr_t *)word, value);
    if (!is_writable) mprotect((void *)page, size, rights);
}

/* The range of the module's symbols in which one of this name would be. */
static void find_candidates(const Module *module, const char *name, uint32_t *first,
                            uint32_t *end) {
    /* This has four numbers, a filter, the first symbol of each bucket, and then for each symbol a
     * word whose lowest bit ends its bucket. The older table's second number counts all symbols. */
    const uint32_t *table = dynamic_table(module, DT_GNU_HASH);
    const uint32_t *older = dynamic_table(module, DT_HASH);
    *first = 0;
    *end = !table && older ? older[1] : 0;
    if (!table || !table[0]) return;
    const uint32_t *buckets = (const uint32_t *)((const ElfW(Addr) *)(table + 4) + table[2]);
    uint32_t hash = 5381;
    while (*name) hash = 33 * hash + *name++;
    *first = *end = buckets[hash % table[0]];
    while (*end && !(buckets[table[0] + (*end)++ - table[1]] & 1)) {}
}

/* The dynamic linker takes the first definition that it finds, and so does this. */
static int redirect_definition(Module *module, size_t size, void *argument) {
    const Redirection *redirection = argument;
    ElfW(Sym) *symbols = dynamic_table(module, DT_SYMTAB);
    const char *names = dynamic_table(module, DT_STRTAB);
    uint32_t i, end;
    for (find_candidates(module, redirection->name, &i, &end); i < end; i++) {
        if (!symbols[i].st_shndx || strcmp(names + symbols[i].st_name, redirection->name)) continue;
        uintptr_t offset = (uintptr_t)redirection->target - module->dlpi_addr;
        write_word(module, &symbols[i].st_value, offset);
        return true;
    }
    return false;
}

/* It gives up if more modules have been loaded, as the linker may still be at work on one. */
static int redirect_imports(Module *module, size_t size, void *loads) {
    if (module->dlpi_adds != *(uint64_t *)loads) return true;
    const ElfW(Sym) *symbols = dynamic_table(module, DT_SYMTAB);
    const char *names = dynamic_table(module, DT_STRTAB);
    bool is_this_library = segment_at(module, PT_LOAD, (uintptr_t)&redirections);
    if (!symbols || is_this_library) return false;
    /* A call goes through the first table, or with `-fno-plt`, as in Rust, through the second. */
    const int tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (size_t table = 0; table < COUNT(tables); table++) {
        const ElfW(Rela) *imports = dynamic_table(module, tables[table][0]);
        size_t count = dynamic_value(module, tables[table][1]) / sizeof *imports;
        for (size_t i = 0; i < count; i++) {
            const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(imports[i].r_info)];
            uintptr_t *slot = (uintptr_t *)(module->dlpi_addr + imports[i].r_offset);
            if (!symbol->st_name || symbol->st_shndx) continue;
            for (const Redirection *each = redirections; each->name; each++)
                if (!strcmp(names + symbol->st_name, each->name))
                    write_word(module, slot, (uintptr_t)each->target);
        }
    }
    return false;
}

static int count_loads(Module *module, size_t size, void *loads) {
    *(uint64_t *)loads = module->dlpi_adds;
    return true;
}

static void lock(void) { pthread_mutex_lock(&iterating); }
static void unlock(void) { pthread_mutex_unlock(&iterating); }

/* True if a visit has ended the walk. */
static bool visit_modules(int (*visit)(Module *, size_t, void *), const void *argument) {
    lock();
    bool was_ended = dl_iterate_phdr(visit, (void *)argument);
    unlock();
    return was_ended;
}

/* The list ends at an entry without a name. Only the first call does anything. */
void redirect_calls(const Redirection *list) {
    static atomic_bool has_begun;
    uint64_t loads;
    if (atomic_exchange(&has_begun, true)) return;
    pthread_atfork(lock, unlock, unlock);
    redirections = list;
    for (; list->name; list++) visit_modules(redirect_definition, list);
    /* A look-up waits for the loads that are under way. */
    do visit_modules(count_loads, &loads);
    while (dlsym(RTLD_DEFAULT, redirections->name) && visit_modules(redirect_imports, &loads));
}
