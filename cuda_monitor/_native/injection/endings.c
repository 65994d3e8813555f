/* Saves the last records when the process ends: by `exit`, `_exit`, `exec` or a signal. */
#include "injection.h"

#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>

static const int signals[] = {SIGHUP, SIGINT, SIGTERM};
static atomic_int fatal_signal;

static void end_by(int number) {
    sigset_t only_this;
    sigemptyset(&only_this);
    sigaddset(&only_this, number);
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &only_this, NULL);
    raise(number);
}

/* It stands in for the default action. A later handler that calls it means to decide by itself. */
static void on_signal(int number) {
    struct sigaction current;
    if (sigaction(number, NULL, &current) || current.sa_handler != on_signal) return;
    fatal_signal = number;
    save_now(0, false);
    end_by(number);
    fatal_signal = 0; /* The first process of a container survives that. */
}

static void save(bool is_last) {
    if (recorded_process != getpid()) return; /* A child of `vfork` shares this memory. */
    save_now(GPU_PATIENCE_NS, is_last);
    /* Without our handler, this thread would not have come so far. */
    if (fatal_signal) end_by(fatal_signal);
}

static void at_exit(void) { save(true); }

/* No handler runs at `_exit` or `exec`, so the program's calls to them are pointed at these. */

static void saving_exit(int status) { save(true), _exit(status); }
static int saving_execv(const char *path, char **words) { return save(false), execv(path, words); }
static int saving_execvp(const char *file, char **words) {
    return save(false), execvp(file, words);
}
static int saving_execve(const char *path, char **words, char **variables) {
    return save(false), execve(path, words, variables);
}
static int saving_execvpe(const char *file, char **words, char **variables) {
    return save(false), execvpe(file, words, variables);
}

/* The arguments end at a null, which for `execle` is followed by the environment. */
#define LISTING_EXEC(name, call)                                                        \
    static int saving_##name(const char *path, char *first, ...) {                      \
        va_list rest;                                                                   \
        size_t count = 1;                                                               \
        va_start(rest, first);                                                          \
        for (char *word = first; word; word = va_arg(rest, char *)) count++;            \
        va_end(rest);                                                                   \
        char *words[count];                                                             \
        va_start(rest, first);                                                          \
        for (size_t i = 0; i < count; i++) words[i] = i ? va_arg(rest, char *) : first; \
        int result = call;                                                              \
        va_end(rest);                                                                   \
        return result;                                                                  \
    }
LISTING_EXEC(execl, saving_execv(path, words))
LISTING_EXEC(execlp, saving_execvp(path, words))
LISTING_EXEC(execle, saving_execve(path, words, va_arg(rest, char **)))

static const struct {
    const char *name;
    void *target;
} redirections[] = {
    {"_exit", saving_exit},    {"_Exit", saving_exit},    {"execv", saving_execv},
    {"execvp", saving_execvp}, {"execve", saving_execve}, {"execvpe", saving_execvpe},
    {"execl", saving_execl},   {"execlp", saving_execlp}, {"execle", saving_execle},
};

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
    if (!segment || !(segment->p_flags & PF_W)) return;
    /* The dynamic linker makes the pages that end within this segment read-only. */
    bool is_read_only = segment_at(module, PT_GNU_RELRO, page + size - 1);
    if (is_read_only && mprotect((void *)page, size, PROT_READ | PROT_WRITE)) return;
    atomic_store((void *_Atomic *)slot, target);
    if (is_read_only) mprotect((void *)page, size, PROT_READ);
}

/* Only the program and its language's runtime are changed. Other libraries rarely end a process. */
static int redirect_imports(struct dl_phdr_info *module, size_t size, void *unused) {
    const ElfW(Phdr) *dynamic = segment_at(module, PT_DYNAMIC, 0);
    if (!dynamic || (*module->dlpi_name && !strstr(module->dlpi_name, "/libpython"))) return 0;
    uintptr_t values[DT_NUM] = {}, base = module->dlpi_addr;
    for (const ElfW(Dyn) *entry = (void *)(base + dynamic->p_vaddr); entry->d_tag; entry++)
        if (entry->d_tag < DT_NUM) values[entry->d_tag] = entry->d_un.d_val;
    if (values[DT_SYMTAB] < base) return 0; /* The C library has not made these absolute. */
    const ElfW(Sym) *symbols = (void *)values[DT_SYMTAB];
    /* A call goes through the first table, or with `-fno-plt`, as in Rust, through the second. */
    const int tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (size_t table = 0; table < COUNT(tables); table++) {
        const ElfW(Rela) *imports = (void *)values[tables[table][0]];
        for (size_t i = 0; i < values[tables[table][1]] / sizeof *imports; i++) {
            const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(imports[i].r_info)];
            if (!symbol->st_name || symbol->st_shndx || symbol->st_value) continue;
            for (size_t j = 0; j < COUNT(redirections); j++)
                if (!strcmp((char *)values[DT_STRTAB] + symbol->st_name, redirections[j].name))
                    write_slot(module, base + imports[i].r_offset, redirections[j].target);
        }
    }
    return 0;
}

void guard_endings(void) {
    atexit(at_exit);
    for (size_t i = 0; i < COUNT(signals); i++) {
        struct sigaction action;
        if (sigaction(signals[i], NULL, &action) || action.sa_handler != SIG_DFL) continue;
        action = (struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_ONSTACK};
        sigaction(signals[i], &action, NULL);
    }
    dl_iterate_phdr(redirect_imports, NULL);
}

/* The agent puts off only those signals that have their default action. */
void release_signals(void) {
    for (size_t i = 0; i < COUNT(signals); i++) {
        struct sigaction action;
        if (!sigaction(signals[i], NULL, &action) && action.sa_handler == on_signal)
            signal(signals[i], SIG_DFL);
    }
}
