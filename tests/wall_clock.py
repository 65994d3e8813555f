"""A wall clock that one process can step, as NTP or an administrator would for the whole host."""

import ctypes
import subprocess

SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

long wall_clock_step;

int clock_gettime(clockid_t clock, struct timespec *time) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec += wall_clock_step;
    return result;
}
"""


def steppable_wall_clock(folder):
    """The path of a library for `LD_PRELOAD`."""
    library = str(folder / "wall_clock.so")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return library


def step_wall_clock(seconds):
    """Call in a process that has preloaded it."""
    ctypes.c_long.in_dll(ctypes.CDLL(None), "wall_clock_step").value += seconds
