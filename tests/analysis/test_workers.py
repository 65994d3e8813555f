"""Whose scopes the launches of a framework's worker thread belong to."""

from dataclasses import replace

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.analysis import workers
from cuda_monitor.tables.container import take
from tests.synthetic import MAIN, MS, T0, US, Builder

WORKER, SECOND_WORKER, LOADER, FIRST, SECOND = 1, 2, 3, 4, 5
STEP, STEPS = 5 * MS, 6


class Job(Builder):
    """Each kernel is named after the scope that it should get."""

    def __init__(self):
        super().__init__(pid=MAIN, worker_threads=frozenset({WORKER, SECOND_WORKER}))

    def launch(self, name, start, count, thread, every=20 * US, **where):
        for time in range(start, start + count * every, every):
            self.kernel(name, time + 5 * US, time + 6 * US, launch=time, thread=thread, **where)

    def train(self, name, thread=MAIN, offset=0, worker=WORKER, step=STEP, forward=40, **where):
        """Steps of 1 ms forward and 2.3 ms backward. The worker pauses once in mid-pass."""
        for start in range(offset, offset + STEPS * step, step):
            if name:
                self.scope(name, start, start + 3900 * US, thread)
            self.launch(name, start + 1000 * US - forward * 20 * US, forward, thread, **where)
            self.launch(name, start + 1200 * US, 50, worker, **where)
            self.launch(name, start + 2500 * US, 50, worker, **where)

    def load(self, offset, kernels=0, copies=0, **where):
        """A loader that enters its scope at this point of each step, and stays in it."""
        for start in range(offset + 1, STEPS * STEP, STEP):
            self.scope("load", start, start + STEP, LOADER)
            for index in range(copies):
                self.call("cudaHostAlloc", start + 40 * US * index, start + 41 * US * index, LOADER)
                self.memcpy(start + MS, start + 2 * MS, launch=start + 1, thread=LOADER, **where)
            self.launch("load", start + 2, kernels, LOADER, every=10 * US, **where)


def wrong(*traces):
    return [
        (name, path)
        for trace in traces
        for name, path in zip(trace.names(trace.kernels), trace.scopes(trace.kernels), strict=True)
        if name != path
    ]


def batches(job, length):
    """As a monitor cuts them. A batch has no call that came before those of its own work."""
    whole, carried = job.tables(), {}
    for start in range(T0 - length, int(whole["kernels"]["end"].max()), length):
        arrays = {}
        for table, rows in whole.arrays.items():
            if table != "ranges":
                within = (rows["start"] >= start) & (rows["start"] < start + length)
                arrays[table] = rows[within]
        calls = whole["api_calls"]
        earlier = np.isin(calls["correlation_id"], arrays["kernels"]["correlation_id"])
        earlier = take(calls, np.flatnonzero(earlier & (calls["start"] < start)))
        context = {"ranges": whole["ranges"], "api_calls": earlier, **carried}
        batch = replace(whole, arrays=arrays, context=context)
        carried = workers.carry_over(batch)
        yield cm.Trace(batch)


def assert_right(job):
    """In the whole trace, in selections, in batches, and in what joins those again."""
    trace = job.trace()
    assert wrong(trace) == []
    assert wrong(*(trace.select(start=T0 + n * MS, end=T0 + (n + 1) * MS) for n in range(9))) == []
    for length in (730 * US, 7 * MS):
        parts = list(batches(job, length))
        assert wrong(*parts) == []
        assert wrong(cm.concat(parts)) == []


@pytest.mark.parametrize("scope", ["train", ""])
@pytest.mark.parametrize(
    "loader",
    [
        {"offset": 1100 * US},
        {"offset": 1100 * US, "copies": 20},
        {"offset": 1100 * US, "kernels": 3},
        {"offset": 2300 * US, "kernels": 3},
        {"offset": 1500 * US, "kernels": 40},
        {"offset": 1000 * US, "kernels": 15, "stream_id": 8},
    ],
    ids=["no calls", "copies", "just before", "in a pause", "many during", "own stream"],
)
def test_a_loader_gets_no_backward_kernel(scope, loader):
    job = Job()
    job.train(scope)
    job.load(**loader)
    assert_right(job)


def test_a_thread_that_launches_all_the_time_gets_none():
    job = Job()
    job.train("learn", FIRST)
    job.scope("act", 0, STEPS * STEP, SECOND)
    job.launch("act", 7, STEPS * 100, SECOND, every=50 * US)
    assert wrong(job.trace()) == []
    # A batch can end too soon after the start of a pass to show that this thread goes on.
    assert len(wrong(*batches(job, 730 * US))) <= 2


def test_a_forward_pass_of_a_few_kernels_prevails_over_a_thread_that_is_done():
    job = Job()
    job.launch("", -MS, 20, MAIN)
    job.train("train", FIRST, forward=4)
    assert wrong(job.trace().select(start=T0 + STEP)) == []


@pytest.mark.parametrize("where", [{"stream_id": 8}, {"device_id": 1, "worker": SECOND_WORKER}])
@pytest.mark.parametrize("offset", [7 * US, 1510 * US])
def test_two_threads_that_train_side_by_side_keep_their_own(where, offset):
    job = Job()
    job.launch("", -MS, 20, MAIN)
    job.launch("", -MS // 2, 20, MAIN, device_id=1)
    job.train("first", FIRST)
    job.train("second", SECOND, offset, **where)
    assert_right(job)


def test_two_threads_that_take_turns_on_one_stream_keep_their_own():
    job = Job()
    job.launch("", -MS, 20, MAIN)
    job.train("first", FIRST, step=2 * STEP)
    job.train("second", SECOND, STEP, step=2 * STEP, forward=10)
    assert_right(job)


def test_one_thread_s_forward_pass_can_overlap_another_s_backward_pass_on_one_stream():
    job = Job()
    job.launch("", -MS, 20, MAIN)
    job.train("first", FIRST)
    job.train("second", SECOND, STEP // 2 + 7)
    # In the first step, the second thread cannot yet be told from a loader.
    assert wrong(job.trace().select(start=T0 + STEP)) == []


def test_a_stream_that_only_the_worker_uses_follows_its_other_launches():
    job = Job()
    job.train("train")
    job.load(1100 * US, kernels=3, stream_id=8)
    job.launch("train", 1510 * US, STEPS, WORKER, every=STEP, stream_id=9)
    assert wrong(job.trace()) == []


def test_threads_that_only_ran_the_forward_pass_do_not_take_the_backward_pass():
    """As in `torch.nn.DataParallel`, where the main thread scatters and computes the loss."""
    job = Job()
    for step, start in enumerate(range(0, 30 * STEP, STEP)):
        job.scope("train", start, start + STEP)
        job.memcpy(start + 2, start + 3, launch=start + 1, device_id=1)
        job.launch("", start + 100 * US, 30, thread=200 + step, device_id=1)
        job.launch("train", start + 800 * US, 10, MAIN)
        job.launch("train", start + 1200 * US, 30, WORKER, device_id=1)
    assert wrong(job.trace()) == []


def test_where_only_workers_launch_the_main_thread_comes_first():
    job = Job()
    job.scope("main", 0, 10 * US)
    job.scope("other", US, 30 * US, FIRST)
    job.launch("main", 5 * US, 1, WORKER)
    job.launch("other", 15 * US, 1, WORKER)
    job.launch("", 35 * US, 1, WORKER)
    assert_right(job)


def test_a_saved_part_keeps_its_hosts(tmp_path):
    job = Job()
    job.train("train", FIRST)
    job.load(1100 * US, kernels=3)
    selection = job.trace().select(start=T0 + 1050 * US, end=T0 + 2 * MS)
    for number, part in enumerate([selection, list(batches(job, 1050 * US))[2]]):
        part.save(tmp_path / str(number))
        loaded = cm.load(tmp_path / str(number))
        assert set(loaded.names(loaded.kernels)) == {"train", "load"}
        assert wrong(loaded, cm.concat([loaded, part.select(end=T0)])) == []
