"""The grace period before unsubscribing."""

import hashlib
import os
import threading
import time
from unittest import mock

import cuda_monitor as cm
from cuda_monitor._native.workarounds import quiesce
from tests.recording.support import wait_until
from tests.standin import CLASSIC
from tests.standin.isolation import isolated


@isolated(CLASSIC)
def test_a_thread_that_waits_for_the_core_runs_before_the_period_ends(gpu):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    endless = "sha1", b"", b"", 2**31 - 1
    busy = threading.Thread(target=hashlib.pbkdf2_hmac, args=endless, daemon=True)
    busy.start()
    clock = time.pthread_getcpuclockid(busy.ident)
    wait_until(lambda: time.clock_gettime(clock) > 0.02)
    for _ in range(20):
        before = time.clock_gettime_ns(clock)
        quiesce.wait(600)
        assert time.clock_gettime_ns(clock) - before >= 300_000


@isolated()
def test_it_passes_after_the_callbacks_are_off_and_before_unsubscribing(gpu):
    seen = []
    mock.patch.object(
        quiesce, "wait", lambda patience: seen.append((gpu.journal()[-1], gpu.subscribers))
    ).start()
    with cm.Monitor():
        gpu.launch()
    assert (seen, gpu.subscribers) == ([("cuptiEnableDomain", 1)], 0)
