"""Helpers for the recording tests."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

from cuda_monitor.cupti import _control
from cuda_monitor.recording.session import session


def flush_only_on_request():
    """For a test, in its own process, that needs records to stay together in a buffer."""
    mock.patch.multiple(session, _FLUSH_PERIOD=1000, _LONGEST_FLUSH_PERIOD=1000).start()


def names(trace, table="kernels"):
    return trace.names(trace[table]).tolist()


def counts(*traces):
    """How often each kernel ran."""
    return Counter(name for trace in traces for name in names(trace))


def launch_scopes(trace):
    """The scopes that launched each kernel, by the kernel's name."""
    return dict(zip(names(trace), trace.scopes(trace.kernels).tolist(), strict=True))


def in_threads(*functions):
    """Call each function on a thread of its own, all at once, and return the results."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def wait_until_stopping(gpu, monitor):
    """Wait until another thread's `stop` is waiting for the GPU, which it does by flushing."""
    wait_until(lambda: not monitor.active)
    for _ in range(3):
        wait_until(lambda: "cuptiActivityFlushAll" in gpu.journal())


@contextmanager
def replaying(gpu, linger, handle=None):
    """Two threads are in the middle of a graph launch nearly all the time."""
    done = threading.Event()
    handle = handle or gpu.instantiate()

    def replay():
        while not done.is_set():
            gpu.graph("other", handle=handle, linger=linger)

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(replay) for _ in range(2)]
        try:
            wait_until(lambda: gpu.lingering == 2)
            yield
        finally:
            done.set()
    for future in futures:
        future.result()


def note_flushes():
    """A list that gets, for each flush from now on, whether it was forced."""
    flush, noted = _control.flush, []

    def note_and_flush(forced=False):
        noted.append(forced)
        flush(forced=forced)

    mock.patch.object(_control, "flush", note_and_flush).start()
    return noted
