/* Saves the last records when the process ends: by `exit`, `_exit`, `exec` or a signal. */
#include "injection.h"

#include <stdarg.h>
#include <sys/stat.h>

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

static void saving_exit(int status) { save(true), tell_agent(ABRUPT_EXIT), _exit(status); }
static void saving_Exit(int status) { save(true), tell_agent(ABRUPT_EXIT), _Exit(status); }

/* Saving waits for the GPU, so it is left out for a file that is sure to be refused. Python tries
 * one in each folder of the PATH. */
#define SAVING_EXEC(is_likely, call)                \
    if (is_likely) save(false), tell_agent(EXEC);   \
    int result = call, error = errno;               \
    tell_agent(FAILED_EXEC);                        \
    return errno = error, result

static bool is_program(const char *path) {
    struct stat status;
    return !stat(path, &status) && S_ISREG(status.st_mode) && !access(path, X_OK);
}

/* Whether `execvp` would find a program of this name. */
static bool is_command(const char *name) {
    const char *folder = getenv("PATH");
    char path[PATH_MAX];
    if (strchr(name, '/')) return is_program(name);
    for (const char *end; folder; folder = *end ? end + 1 : NULL) {
        end = strchrnul(folder, ':');
        if (end - folder + strlen(name) + 2 > sizeof path) continue;
        strcpy(stpcpy(mempcpy(path, folder, end - folder), end == folder ? "" : "/"), name);
        if (is_program(path)) return true;
    }
    return !getenv("PATH"); /* The C library then has folders of its own. */
}

static int saving_execv(const char *path, char **words) {
    SAVING_EXEC(is_program(path), execv(path, words));
}
static int saving_execve(const char *path, char **words, char **variables) {
    SAVING_EXEC(is_program(path), execve(path, words, variables));
}
static int saving_execvp(const char *file, char **words) {
    SAVING_EXEC(is_command(file), execvp(file, words));
}
static int saving_execvpe(const char *file, char **words, char **variables) {
    SAVING_EXEC(is_command(file), execvpe(file, words, variables));
}
static int saving_fexecve(int file, char **words, char **variables) {
    SAVING_EXEC(true, fexecve(file, words, variables));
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

static const Redirection redirections[] = {
    {"_exit", saving_exit},    {"_Exit", saving_Exit},    {"execv", saving_execv},
    {"execvp", saving_execvp}, {"execve", saving_execve}, {"execvpe", saving_execvpe},
    {"execl", saving_execl},   {"execlp", saving_execlp}, {"execle", saving_execle},
    {"fexecve", saving_fexecve}, {},
};

void redirect_endings(void) { redirect_calls(redirections); }

void guard_endings(void) {
    atexit(at_exit);
    for (size_t i = 0; i < COUNT(signals); i++) {
        struct sigaction action;
        if (sigaction(signals[i], NULL, &action) || action.sa_handler != SIG_DFL) continue;
        action = (struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_ONSTACK};
        sigaction(signals[i], &action, NULL);
    }
    redirect_endings();
}

/* The agent takes this handler for a signal's default action, and puts its own in its place. */
EXPORTED void *cuda_monitor_signal_handler(void) { return on_signal; }
