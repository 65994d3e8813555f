/* For the files that call Python, if the process has one. Include it before any other header. */
#include <Python.h> /* For its declarations only. The process may have any Python, or none. */

#include "injection.h"

#define PYTHON(function, ...) ((__typeof__(&function))dlsym(RTLD_DEFAULT, #function))(__VA_ARGS__)

/* interpreter.c */

bool has_recent_python(void);
bool is_only_python_thread(void);
bool holds_gil(void);
bool send_errand(const char *function, int64_t patience);
bool can_send_errands(void);
