"""`cm.scope`, and the attribution of kernels to scopes."""

import asyncio
import copy
import json
import pickle
import threading
import time
from contextvars import Context
from functools import partial
from unittest import mock

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.recording import open_scopes
from cuda_monitor.recording.batches.builder import SelectionDecoder
from cuda_monitor.recording.instruments import scopes
from tests.recording.support import in_threads, launch_scopes, names, wait_until
from tests.standin import V2
from tests.standin.isolation import isolated, run_script


def open_names():
    return [name for _, name, _ in open_scopes()]


def test_scopes_work_while_nothing_records():
    @cm.scope
    def function(value):
        """Its own."""
        return value, open_names()

    with pytest.raises(KeyError), cm.scope(3):
        assert function(1) == (1, ["3", function.__qualname__])
        raise KeyError
    assert (function.__doc__, open_names()) == ("Its own.", [])


def test_a_generator_s_scope_is_open_only_while_it_runs():
    @cm.scope("generator")
    def generator():
        try:
            received = yield open_names()
            yield received
        except KeyError:
            yield "caught"
        return "done"

    steps = generator()
    assert (next(steps), open_names()) == (["generator"], [])
    assert (steps.send("sent"), steps.throw(KeyError())) == ("sent", "caught")
    with pytest.raises(StopIteration, match="done"):
        next(steps)


def test_an_async_generator_cannot_be_decorated():
    async def generator():
        yield

    with pytest.raises(cm.Error, match="async generator"):
        cm.scope("name")(generator)


def test_a_scope_that_is_dropped_while_open_is_forgotten():
    cm.scope("dropped").__enter__()
    assert open_names() == []


def test_a_copy_of_an_open_scope_is_closed_and_works():
    with cm.scope("stored") as stored:
        for duplicate in (copy.deepcopy(stored), pickle.loads(pickle.dumps(stored))):
            with duplicate:
                assert open_names() == ["stored", "stored"]
            assert open_names() == ["stored"]


def test_a_pickled_scope_brings_its_metadata_to_another_process():
    pickled = pickle.dumps(cm.scope("stored", name="n", lock=threading.Lock()))
    assert b"cuda_monitor." not in pickled  # Private modules can move.
    done = run_script(f"""
        import pickle
        stored = pickle.loads({pickled!r})
        Gpu()
        with cm.Monitor() as monitor, stored:
            pass
        trace = monitor.trace
        print(*trace.names(trace.ranges), *trace.names(trace.ranges, "metadata_id"))
    """)
    assert done.stdout == 'stored {"name": "n", "lock": "<lock>"}\n', done.stderr


@isolated()
def test_nesting_reentry_and_scopes_that_outlast_the_monitor(gpu):
    again = cm.scope("again")
    with cm.scope("outer"), cm.Monitor() as monitor:
        gpu.launch("a")
        with again:
            with again:
                gpu.launch("b")
            gpu.launch("c", runtime=False)
    trace = monitor.trace
    assert launch_scopes(trace) == {"a": "outer", "b": "outer/again/again", "c": "outer/again"}
    assert len(set(trace.ranges.id)) == 3
    assert trace.info.start <= trace.ranges.start[0] and trace.ranges.end[0] <= trace.info.end


@isolated(V2)
def test_any_metadata_and_any_name_are_stored(gpu):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    cycle = []
    cycle.append(cycle)
    cases = [
        (
            {"step": np.int64(3), "name": "n", "shape": (1, 2)},
            {"step": 3, "name": "n", "shape": [1, 2]},
        ),
        ({"loss": float("nan")}, {"loss": "nan"}),
        (
            {"odd": Unprintable(), "array": np.ones(2)},
            {"odd": "<Unprintable>", "array": "<ndarray>"},
        ),
        ({"cycle": cycle}, {"cycle": [[[[[[["..."]]]]]]]}),
        (
            {"step": 3, "losses": [float("inf"), Unprintable()]},
            {"step": 3, "losses": ["inf", "<Unprintable>"]},
        ),
    ]
    with cm.Monitor("gpu") as monitor:
        for metadata, _ in cases:
            with cm.scope('"\n\0\udcff', **metadata):
                pass
    trace = monitor.trace
    stored = [json.loads(text) for text in trace.names(trace.ranges, "metadata_id")]
    assert stored == [expected for _, expected in cases]
    assert set(names(trace, "ranges")) == {'"\n\0\\udcff'}


@isolated()
def test_a_scope_belongs_to_its_thread(gpu):
    together = threading.Barrier(3)
    shared = cm.scope("shared")

    def work(name):
        with shared, cm.scope(name):
            together.wait()
            gpu.launch(name)
            together.wait()
        gpu.launch(f"after {name}")

    with cm.Monitor() as monitor, cm.scope("main"):
        in_threads(*(partial(work, name) for name in "abc"))
    expected = {name: f"shared/{name}" for name in "abc"} | {f"after {name}": "" for name in "abc"}
    assert launch_scopes(monitor.trace) == expected


@isolated(V2)
def test_a_scope_belongs_to_its_task(gpu):
    async def request(name):
        with cm.scope(name):
            for step in range(3):
                gpu.launch(f"{name}{step}")
                await asyncio.sleep(0.001 * step)
            await asyncio.create_task(child(name))

    @cm.scope("child")
    async def child(name):
        await asyncio.sleep(0)
        gpu.launch(f"{name} child")

    async def bystander():
        for step in range(4):
            gpu.launch(f"free{step}")
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(request("a"), bystander(), request("b"))
        assert "call_soon" not in vars(asyncio.get_running_loop())

    with cm.Monitor() as monitor:
        asyncio.run(main())
    assert launch_scopes(monitor.trace) == {
        **{f"{name}{step}": name for name in "ab" for step in range(3)},
        **{f"{name} child": f"{name}/child" for name in "ab"},
        **{f"free{step}": "" for step in range(4)},
    }


@isolated(V2)
def test_a_task_s_scope_that_began_before_the_monitor_claims_no_other_task_s_work(gpu):
    async def sleeper(done):
        with cm.scope("sleeper"):
            await done.wait()

    async def main():
        done = asyncio.Event()
        task = asyncio.create_task(sleeper(done))
        await asyncio.sleep(0)
        with cm.scope("starter"), cm.Monitor() as monitor:
            gpu.launch()
            asyncio.get_running_loop().call_soon(gpu.launch, "other", context=Context())
            await asyncio.sleep(0)
            gpu.launch("resumed")
        done.set()
        await task
        return monitor.trace

    assert launch_scopes(asyncio.run(main())) == {
        "tiny": "starter",
        "other": "",
        "resumed": "starter",
    }


@isolated()
def test_a_batch_knows_the_scopes_of_its_neighbours(gpu):
    with cm.Monitor() as monitor, cm.scope("open"):
        with cm.scope("closed"), gpu.range("nvtx"):
            gpu.hang("slow")
        batches = [monitor.drain(), monitor.drain()]
        gpu.launch("quick")
        batches.append(monitor.drain())
        gpu.release()
        batches.append(monitor.drain())
    expected = [{}, {}, {"quick": "open"}, {"slow": "open/closed/nvtx"}]
    if gpu.records == "classic":
        expected = [{}, {}, {}, expected[2] | expected[3]]
    assert [launch_scopes(batch) for batch in batches] == expected
    whole = cm.concat([*batches, monitor.trace])
    assert (names(whole, "ranges"), len(whole.api_calls)) == (["open", "closed", "nvtx"], 2)
    assert launch_scopes(whole) == expected[2] | expected[3]


@isolated()
def test_work_that_arrives_as_a_batch_is_cut_brings_its_launch_calls(gpu):
    def launch_and_take(decoder, now):
        patch.stop()
        gpu.launch(count=3000)
        gpu.wait_for_delivery()
        time.sleep(0.1)  # For the decoding thread.
        return decoder.take(now)

    patch = mock.patch.object(SelectionDecoder, "take", launch_and_take)
    with cm.Monitor(max_memory=8 << 20) as monitor:
        patch.start()
        (batch,) = in_threads(cm.scope("step")(monitor.drain))
    assert set(batch.scopes(batch.kernels)) == {"step"}


@isolated()
def test_work_that_finishes_before_its_launch_returns_has_its_scope(gpu):
    drained = []

    def drain_until_it_comes():
        wait_until(lambda: drained.append(monitor.drain()) or len(drained[-1].kernels))

    with cm.Monitor() as monitor:
        in_threads(cm.scope("step")(lambda: gpu.launch(return_us=500_000)), drain_until_it_comes)
    assert launch_scopes(drained[-1]) == {"tiny": "step"}
    whole = cm.concat([*drained, monitor.trace])
    assert (launch_scopes(whole), len(whole.api_calls)) == ({"tiny": "step"}, 1)


@isolated()
def test_work_whose_launch_outlasts_the_stop_has_its_scope(gpu):
    def stop_once_launched():
        wait_until(lambda: gpu.settings.next_correlation > before)
        time.sleep(0.1)
        monitor.stop()

    monitor, before = cm.Monitor().start(), gpu.settings.next_correlation
    in_threads(cm.scope("step")(lambda: gpu.launch(return_us=1_000_000)), stop_once_launched)
    assert launch_scopes(monitor.trace) == {"tiny": "step"}


@pytest.mark.parametrize("when", ["before", "after"])
@isolated()
def test_a_scope_that_closes_as_a_batch_is_cut_keeps_its_work(gpu, when):
    take, step = scopes._rows, cm.scope("step")

    def close_and_take(log, draft):
        patch.stop()
        rows = take(log, draft) if when == "after" else None
        gpu.launch("late")
        step.__exit__(None, None, None)
        return rows or take(log, draft)

    def work():  # Not on the main thread, which has another do its draining.
        with step:
            gpu.launch("early")
            patch.start()
            return monitor.drain()

    patch = mock.patch.object(scopes, "_rows", close_and_take)
    with cm.Monitor() as monitor:
        (first,) = in_threads(work)
    assert launch_scopes(first) == {"early": "step"}
    assert launch_scopes(monitor.trace) == {"late": "step"}
