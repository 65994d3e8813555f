/* Points the calls that the program and its libraries make to some functions at ours. */
#include "injection.h"

#include <sys/mman.h>

static const Redirection *redirections;
static _Atomic pid_t redirecting_process;
/* A child that is forked during `dl_iterate_phdr` would inherit the lock which that holds. */
static pthread_mutex_t iterating = PTHREAD_MUTEX_INITIALIZER;

/* The module's segment of this type that holds an address or, for 0, its first. */
static const ElfW(Phdr) *segment_at(const struct dl_phdr_info *module, uint32_t type,
                                    uintptr_t at) {
    for (const ElfW(Phdr) *each = module->dlpi_phdr; each < module->dlpi_phdr + module->dlpi_phnum;
         each++)
        if (each->p_type == type && (!at || at - module->dlpi_addr - each->p_vaddr < each->p_memsz))
            return each;
    return NULL;
}

static void write_slot(const struct dl_phdr_info *module, uintptr_t slot, void *target) {
    size_t size = getpagesize();
    uintptr_t page = slot / size * size;
    const ElfW(Phdr) *segment = segment_at(module, PT_LOAD, slot);
    if (!segment || !(segment->p_flags & PF_W) || *(void **)slot == target) return;
    /* The dynamic linker makes the pages that end within this segment read-only. */
    bool is_read_only = segment_at(module, PT_GNU_RELRO, page + size - 1);
    if (is_read_only && mprotect((void *)page, size, PROT_READ | PROT_WRITE)) return;
    atomic_store((void *_Atomic *)slot, target);
    if (is_read_only) mprotect((void *)page, size, PROT_READ);
}

static void redirect_imports(const struct dl_phdr_info *module) {
    const ElfW(Phdr) *dynamic = segment_at(module, PT_DYNAMIC, 0);
    bool is_this_library = segment_at(module, PT_LOAD, (uintptr_t)&redirections);
    if (!dynamic || is_this_library) return;
    uintptr_t values[DT_NUM] = {}, base = module->dlpi_addr;
    for (const ElfW(Dyn) *entry = (void *)(base + dynamic->p_vaddr); entry->d_tag; entry++)
        if (entry->d_tag < DT_NUM) values[entry->d_tag] = entry->d_un.d_val;
    if (values[DT_SYMTAB] < base) return; /* The C library has not made these absolute. */
    const ElfW(Sym) *symbols = (void *)values[DT_SYMTAB];
    /* A call goes through the first table, or with `-fno-plt`, as in Rust, through the second. */
    const int tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (size_t table = 0; table < COUNT(tables); table++) {
        const ElfW(Rela) *imports = (void *)values[tables[table][0]];
        for (size_t i = 0; i < values[tables[table][1]] / sizeof *imports; i++) {
            const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(imports[i].r_info)];
            if (!symbol->st_name || symbol->st_shndx || symbol->st_value) continue;
            for (const Redirection *each = redirections; each->name; each++)
                if (!strcmp((char *)values[DT_STRTAB] + symbol->st_name, each->name))
                    write_slot(module, base + imports[i].r_offset, each->target);
        }
    }
}

/* These two are surely not being loaded any more. */
static int redirect_if_program(struct dl_phdr_info *module, size_t size, void *unused) {
    if (!*module->dlpi_name || strstr(module->dlpi_name, "/libpython")) redirect_imports(module);
    return 0;
}

static int redirect_unless_loading(struct dl_phdr_info *module, size_t size, void *loads) {
    if (module->dlpi_adds != *(uint64_t *)loads) return true;
    redirect_imports(module);
    return false;
}

static int count_loads(struct dl_phdr_info *module, size_t size, void *loads) {
    *(uint64_t *)loads = module->dlpi_adds;
    return true;
}

static void lock(void) { pthread_mutex_lock(&iterating); }
static void unlock(void) { pthread_mutex_unlock(&iterating); }
static void guard_forks(void) { pthread_atfork(lock, unlock, unlock); }

static void visit_modules(int (*visit)(struct dl_phdr_info *, size_t, void *), void *argument) {
    lock();
    dl_iterate_phdr(visit, argument);
    unlock();
}

/* A library must not be changed while the dynamic linker is still at work on it. */
static void *follow_loads(void *unused) {
    for (uint64_t loads, followed = 0;; followed = loads, nap(TICK_NS)) {
        visit_modules(count_loads, &loads);
        /* A look-up waits for the loads that are under way. */
        if (loads != followed && dlsym(RTLD_DEFAULT, redirections->name))
            visit_modules(redirect_unless_loading, &loads);
    }
    return NULL;
}

/* The list ends at an entry without a name. A library that is loaded later follows within a tick. */
void keep_redirecting(const Redirection *list) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (atomic_exchange(&redirecting_process, getpid()) == getpid()) return;
    pthread_once(&once, guard_forks);
    redirections = list;
    visit_modules(redirect_if_program, NULL);
    start_thread(follow_loads, NULL);
}
