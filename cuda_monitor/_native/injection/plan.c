/* Reads what `cli/spool/plan.py` wrote: entries of the form "key value", each ended by a zero. */
#include "injection.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

Plan plan;
static const char *entries, *entries_end;

/* The value of the next entry with this key after the value `previous`, which may be null. */
const char *plan_next(const char *key, const char *previous) {
    size_t length = strlen(key);
    const char *entry = previous ? previous + strlen(previous) + 1 : entries;
    for (; entry < entries_end; entry += strlen(entry) + 1)
        if (!strncmp(entry, key, length) && entry[length] == ' ') return entry + length + 1;
    return NULL;
}

static int64_t number(const char *key) {
    const char *value = plan_next(key, NULL);
    return value ? atoll(value) : 0;
}

/* The plan names code to run, so one that another user could have written is not read. */
static bool is_private(int file, struct stat *status) {
    return !fstat(file, status) && status->st_uid == geteuid() && !(status->st_mode & 077);
}

bool plan_load(void) {
    const char *path = secure_getenv("CUDA_MONITOR_SPOOL_PLAN");
    int file = path ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (file < 0) return false;
    struct stat status;
    const char *text = MAP_FAILED;
    if (is_private(file, &status))
        text = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (text == MAP_FAILED || text[status.st_size - 1]) return false;
    entries = text;
    entries_end = text + status.st_size;
    plan = (Plan){
        .path = strdup(path),
        .folder = plan_next("folder", NULL),
        .cupti = plan_next("cupti", NULL),
        .refusal = plan_next("refusal", NULL),
        .boot_time = number("boot_time"),
        .not_before = number("not_before"),
        .duration = number("duration"),
        .waits_for_profiler = number("waits_for_profiler"),
        .is_armed = number("is_armed"),
        .may_hand_over = number("may_hand_over"),
        .has_stacks = number("has_stacks"),
        .origin_field = number("origin_field"),
        .nvtx_start_kind = number("nvtx_start_kind"),
        .most_spooled_bytes = number("most_spooled_bytes"),
    };
    return plan.path && plan.folder && !plan_is_abandoned();
}

/* `run` holds a lock on the plan, which ends even if `run` is killed. */
bool plan_is_abandoned(void) {
    struct flock lock = {.l_type = F_WRLCK};
    int file = open(plan.path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return errno == ENOENT;
    bool is_free = !fcntl(file, F_GETLK, &lock) && lock.l_type == F_UNLCK;
    close(file);
    return is_free;
}

bool plan_has_quirk(const char *name, uint32_t version) {
    const char *value = plan_next(name, NULL);
    uint32_t first, last;
    return value && sscanf(value, "%u %u", &first, &last) == 2 && first <= version &&
           version <= last;
}

/* Adds the offsets of one role, from the version of the struct that has this size. */
static void find_offsets(const char *role, uint32_t kind, uint32_t size, uint32_t *offsets,
                         size_t room) {
    for (const char *value = NULL; room && (value = plan_next(role, value));) {
        uint32_t its_kind, smallest, largest, offset;
        if (sscanf(value, "%u %u %u %u", &its_kind, &smallest, &largest, &offset) != 4) continue;
        if (its_kind == kind && smallest <= size && size <= largest) *offsets++ = offset, room--;
    }
}

RecordShape plan_shape(uint32_t kind, uint32_t size) {
    RecordShape shape = {.size = size};
    find_offsets("string", kind, size, shape.strings, MOST_FIELDS - 1);
    find_offsets("time", kind, size, shape.times, MOST_FIELDS - 1);
    find_offsets("correlation", kind, size, &shape.correlation, 1);
    return shape;
}
