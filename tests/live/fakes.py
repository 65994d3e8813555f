"""Batches written by hand, and a monitor that delivers them when told to."""

import threading
import time
import urllib.request
from dataclasses import replace

from cuda_monitor.tables import Health, Tables
from cuda_monitor.trace import Trace
from tests.synthetic import T0, Builder

SECOND = 10**9
HOSTILE_NAMES = [
    'quote " and } 1\ninjected_metric 1',
    "back\\slash\\",
    "\\n is not a newline",
    "\x1b[2J\x1b]0;title\x07[bold red]markup[/]",
    "nul \x00 return \r separator \u2028 tab \t",
    "bad byte \udcff and 核",
    "x" * 65536 + "a",
    "x" * 65536 + "b",
]


def second(index=0, length=1):
    """A builder for the batch that covers `length` seconds from this one on."""
    return Builder(start=T0 + index * SECOND, end=T0 + (index + length) * SECOND)


def kernels(names, index=0, duration=1000):
    """A batch with these kernels, one after another."""
    builder = second(index)
    for position, name in enumerate(names):
        start = index * SECOND + 1 + position * duration
        builder.kernel(name, start, start + duration)
    return builder.tables()


def steps(durations, gpu=(), name="step"):
    """A batch of scopes that take these times. Each launches a kernel if `gpu` has its time."""
    builder, now = second(), 1
    for index, duration in enumerate(durations):
        builder.scope(name, now, now + duration)
        if gpu:
            builder.kernel("work", now + 10, now + 10 + gpu[index], launch=now + 1)
        now += duration + 1
    return builder.tables()


def with_health(tables, **counts):
    return replace(tables, health=Health(**counts))


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as reply:
        return reply.read()


def wait_for(condition, seconds=20):
    """The condition's value, once it is true."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class FakeMonitor:
    """What `Watch` uses of `Monitor`. Batches in `waiting` come at the next delivery."""

    def __init__(self, kinds, *, on_batch):
        self.on_batch = on_batch
        self.active = False
        self.trace = Trace(Tables())
        self.waiting = []
        self.held = Tables()
        self.stalled = 0.0
        self.polls = 0
        self._lock = threading.Lock()

    def feed(self, *batches):
        self.waiting += batches
        self.deliver()

    def start(self):
        self.active = True

    def stop(self, timeout, detach):
        self.deliver()
        self.active = False
        return self.trace

    def deliver(self):
        with self._lock:
            while self.waiting:
                self.on_batch(Trace(self.waiting.pop(0)))

    def held_work(self):
        return self.held

    def untraced_ns(self):
        return 0

    def stalled_for(self):
        self.polls += 1
        return self.stalled

    def memory_used(self):
        return 12345
