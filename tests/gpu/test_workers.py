"""Backward kernels get the scopes of the thread that called `backward()`."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import cuda_monitor as cm
from tests.gpu.checks import check_all, in_thread, repeating

pytestmark = pytest.mark.gpu(once=True)
STEPS = 80


def trainer(torch):
    """A function that trains for some steps in a scope, or in none."""
    layers = [layer for _ in range(12) for layer in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    model, x = torch.nn.Sequential(*layers).cuda(), torch.ones(32, 64, device="cuda")

    def train(scope, steps=STEPS):
        for _ in range(steps):
            with cm.scope(scope) if scope else nullcontext():
                model(x).sum().backward()
        torch.cuda.synchronize()

    train("", steps=1)
    return train


def launched_by(trace, threads):
    """The correlation ids of these threads' calls."""
    return trace.api_calls.correlation_id[np.isin(trace.api_calls.thread_id, list(threads))]


def backward_paths(whole, parts):
    """How many of the worker's kernels have each path, with each part attributed by itself."""
    ids = launched_by(whole, whole.info.worker_threads)
    found = Counter()
    for part in parts:
        if len(kernels := part.kernels[np.isin(part.kernels.correlation_id, ids)]):
            found.update(part.scopes(kernels))
    return found


def test_a_loader_gets_no_backward_kernel():
    import torch

    train, stream, data = trainer(torch), torch.cuda.Stream(), torch.ones(1 << 14)

    def copy():
        return data.pin_memory().cuda(non_blocking=True)

    def prefetch():
        with torch.cuda.stream(stream):
            copy().mul_(2).add_(1)

    def check(work, scope, call):
        def load():
            with cm.scope("load"):
                work()
                time.sleep(0.0005)

        batches = []
        with cm.Monitor(on_batch=batches.append, interval=0.005), repeating(load):
            call(partial(train, scope))
            while len(batches) < 3:
                time.sleep(0.005)
        whole = cm.concat(batches)
        case = work.__name__, scope, call.__name__
        assert whole.health.ok, whole.health
        assert len(batches) > 2, case
        assert whole.info.start <= whole.kernels.start[0], case
        assert whole.kernels.end.max() <= whole.info.end, case
        in_whole, in_batches = backward_paths(whole, [whole]), backward_paths(whole, batches)
        assert set(in_whole) == {scope} and in_whole[scope] > 24 * STEPS, (case, in_whole)
        assert in_batches == in_whole, (case, in_batches)

    def nothing():
        pass

    def here(function):
        function()

    prefetch()
    check_all(
        *(
            partial(check, work, scope, call)
            for work in (nothing, copy, prefetch)
            for scope, call in [("train", here), ("", here), ("train", in_thread)]
        )
    )


def test_two_threads_that_train_on_streams_of_their_own_keep_their_own_kernels():
    import torch

    streams = {name: torch.cuda.Stream() for name in ("first", "second")}

    def on_stream(name, function, *arguments):
        with torch.cuda.stream(streams[name]):
            return function(*arguments)

    trainers = {name: on_stream(name, trainer, torch) for name in streams}
    with cm.Monitor() as monitor, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: on_stream(name, trainers[name], name), streams))
    trace = monitor.trace

    found = backward_paths(trace, [trace])
    assert set(found) == set(streams) and found["first"] == found["second"] > 24 * STEPS, found
    pairs = set(zip(trace.kernels.stream_id.tolist(), trace.scopes(trace.kernels), strict=True))
    assert len(pairs) == 2, pairs
