"""A framework and an extension that use the stand-in driver."""

import subprocess
from textwrap import dedent

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti._enums import ActivityFlag, CallbackDomain, ResourceCallback
from tests.cli.support import write
from tests.standin import build

(LAUNCH, *_) = cm.cupti._calls.numbers(cm.cupti.ActivityKind.DRIVER, "cuLaunchKernel")


FRAMEWORK = """
    import ctypes, sys
    cuda = _C = sys.modules[__name__]
    waiting = []
    _lazy_call = waiting.append
    def _cuda_getDeviceCount(): ctypes.PyDLL("libcuda.so.1").cuInit(0)
    def is_available(): _C._cuda_getDeviceCount()
    def count_devices(): ctypes.PyDLL("libcuda.so.1").cuInit(0)
    def no_grad(function): function()
    def backward(): ctypes.CDLL("libcuda.so.1").cuInit(0)
    def init(): [function() for function in waiting]
"""
COMPILER = """
    import torch, unittest.mock
    torch.is_available()
    __getattr__ = unittest.mock.MagicMock()  # Hooking this module any sooner gives a warning.
"""


@pytest.fixture
def with_torch(tmp_path):
    """Writes main.py beside a stand-in for PyTorch. `launch()` in it is an extension's launch."""
    preamble = f"""
        import ctypes, os, sys, threading, time, torch
        def launch():
            os.environ.pop("STANDIN_NO_CONTEXT", None)
            ctypes.CDLL("libcupti.so.13").standin_call({LAUNCH}, b"left", b"left", False)
    """
    (tmp_path / "torch").mkdir()
    write(tmp_path / "torch/__init__.py", FRAMEWORK)
    write(tmp_path / "torch/_dynamo.py", COMPILER)
    return lambda script: write(tmp_path / "main.py", dedent(preamble) + dedent(script))


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    """A library that initialises CUDA and launches within one call, or with EAGER as it loads."""
    source = f"""
        #include <glob.h>
        #include <pthread.h>
        #include <signal.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <unistd.h>
        static pthread_t worker;
        static int launches_left = 3000;
        int cuInit(int), standin_call(int, const char *, const char *, int);
        void *work(void *unused) {{
            cuInit(0);
            unsetenv("STANDIN_NO_CONTEXT");
            standin_call({LAUNCH}, "right", "right", 0);
            return NULL;
        }}
        void work_on_own_thread(void) {{
            pthread_t thread;
            pthread_create(&thread, NULL, work, NULL);
            pthread_join(thread, NULL);
        }}
        static void *work_on(void *unused) {{
            for (;; usleep(1000)) {{
                standin_call({LAUNCH}, "busy", "busy", 0);
                if (!--launches_left) return NULL;
            }}
        }}
        void leave_a_thread_working(void) {{
            work(NULL);
            pthread_create(&worker, NULL, work_on, NULL);
            usleep(20000);
        }}
        void join(void) {{ pthread_join(worker, NULL); }}
        static void *leave(void *unused) {{ exit(3); }}
        void exit_on_own_thread(void) {{ pthread_create(&worker, NULL, leave, NULL); }}
        void exit_twice(void) {{
            exit_on_own_thread();
            while (access("saving", F_OK)) usleep(100);
            exit(4);
        }}
        void exit_and_join(void) {{ exit_on_own_thread(), join(); }}
        void exit_and_spin(void) {{ for (exit_on_own_thread();;) {{}} }}
        void exit_and_launch(void) {{
            for (exit_on_own_thread();;) {{
                standin_call({LAUNCH}, "busy", "busy", 0);
                for (volatile int i = 0; i < 100000; i++) {{}}
            }}
        }}
        void replace_program(void) {{ execlp("sh", "sh", "-c", "exit 3", NULL); }}
        void end_abruptly(void) {{ _exit(3); }}
        void end_in_handler(void) {{
            struct sigaction action = {{.sa_flags = SA_NODEFER}};
            action.sa_handler = (void *)end_abruptly;
            sigaction(SIGUSR1, &action, NULL), raise(SIGUSR1);
        }}
        void fail_to_replace_program(void) {{ execlp("no such program", "", NULL); }}
        void replace_and_spin(void) {{
            for (pthread_create(&worker, NULL, (void *)replace_program, NULL);;) {{}}
        }}
        void hang(void) {{ standin_call({LAUNCH}, "hang", "hang", 1); }}
        void work_and_hang(void) {{ work(NULL), hang(); }}
        void work_and_sleep(int seconds) {{ work(NULL), sleep(seconds); }}
        void standin_notify(int, int), standin_mark(int, int, const char *, int);
        void work_in_tight_ranges(void) {{
            for (int id = 1; id <= 200; id++) {{
                standin_mark({ActivityFlag.MARKER_START:d}, id, "tight", 0);
                standin_call({LAUNCH}, "right", "right", 0);
                standin_mark({ActivityFlag.MARKER_END:d}, id, NULL, 0);
            }}
        }}
        void work_in_ranges(void) {{
            cuInit(0);
            standin_mark({ActivityFlag.MARKER_START:d}, 1, "open", 0);
            standin_mark({ActivityFlag.MARKER_START:d}, 2, "closed", 0);
            work(NULL);
            standin_mark({ActivityFlag.MARKER_END:d}, 2, NULL, 0);
        }}
        void hang_with_a_stale_name(void) {{
            cuInit(0);
            standin_notify({CallbackDomain.RESOURCE:d},
                           {ResourceCallback.MODULE_UNLOAD_STARTING:d});
            standin_call({LAUNCH}, "fresh", "stale", 1);
        }}
        /* Waits until `run` has made a trace of a journal. */
        void wait_for_journal(void) {{
            glob_t found;
            char pattern[64];
            sprintf(pattern, "job/*-%d-??????????*/kernels/part-*", getpid());
            while (glob(pattern, 0, NULL, &found)) usleep(10000);
        }}
        void work_until_journaled(void) {{ work(NULL), wait_for_journal(); }}
        void work_until_killed(int victim) {{
            work_until_journaled(), usleep(300000), kill(victim, SIGKILL), sleep(60);
        }}
        void work_much(int count) {{
            for (int i = 1; i <= count; i++) {{
                standin_call({LAUNCH}, "busy", "busy", 0);
                if (i % 1000 == 0) usleep(10000);
            }}
            sleep(2);
        }}
        void work_when_told(void) {{
            while (access("go", F_OK)) usleep(100);
            work(NULL);
        }}
        void leave_a_thread_waiting(void) {{
            pthread_create(&worker, NULL, (void *)work_when_told, NULL);
        }}
        void exit_and_sleep(void) {{ exit_on_own_thread(), sleep(60), abort(); }}
        __attribute__((constructor)) void load(void) {{ if (getenv("EAGER")) work(NULL); }}
    """
    path = tmp_path_factory.mktemp("extension") / "extension.so"
    libraries = [build.folder() / build.DRIVER, build.folder() / build.CUPTI, "-pthread"]
    command = ["cc", "-shared", "-fPIC", write(path.with_suffix(".c"), source), *libraries]
    subprocess.run([*command, "-o", path], check=True)
    return f'ctypes.PyDLL("{path}")'
