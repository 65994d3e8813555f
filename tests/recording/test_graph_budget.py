"""CUPTI 12.9 and 13.0.0 trace no graph launch that they may not survive."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import ActivityAttr, ActivityKind
from cuda_monitor.recording.session.callbacks import Callbacks
from cuda_monitor.recording.session.classic import ClassicBackend
from tests.recording.support import counts, in_threads, note_flushes, replaying, wait_until
from tests.standin import CLASSIC, CUPTI_12, CUPTI_13_0_0
from tests.standin.gpu import NEVER, Gpu
from tests.standin.isolation import isolated
from tests.standin.torch_profiler import import_torch, profile_launches


def replay(gpu, nodes):
    gpu.graph(nodes=1000, count=nodes // 1000)


@isolated(28, CUPTI_13_0_0)
def test_tracing_ends_in_time_and_says_so(gpu):
    with pytest.warns(cm.MonitorWarning, match="can destroy"):
        with cm.Monitor() as first:
            replay(gpu, 100_000)
        with cm.Monitor() as second:
            replay(gpu, 300_000)
            assert ActivityKind.CONCURRENT_KERNEL not in gpu.enabled_kinds
            with cm.Monitor() as third:
                gpu.launch(count=3)
            replay(gpu, 1000)

    assert (counts(first.trace), first.trace.health.ok) == ({"node": 100_000}, True)
    assert 50_000 < counts(second.trace)["node"] < 150_000
    assert "ended early" in str(second.trace.health)
    assert (counts(third.trace), third.trace.health.ok) == ({"tiny": 3}, True)
    assert (gpu.subscribers, gpu.enabled_kinds) == (0, set())


@isolated(CUPTI_13_0_0)
def test_a_start_that_meets_the_end_of_the_budget_leaves_nothing_on(gpu):
    enable = ClassicBackend._enable_guarded

    def enable_after_a_replay(source, kind):
        if kind == ActivityKind.CONCURRENT_KERNEL:
            mock.patch.object(ClassicBackend, "_enable_guarded", enable).start()
            in_threads(lambda: replay(gpu, 1000))
        enable(source, kind)

    with pytest.warns(cm.MonitorWarning):
        with cm.Monitor():
            gpu.graph(nodes=250_000)
        mock.patch.object(ClassicBackend, "_enable_guarded", enable_after_a_replay).start()
        with cm.Monitor() as monitor:
            pass
    assert "ended early" in str(monitor.trace.health)
    assert (gpu.subscribers, gpu.enabled_kinds) == (0, set())


@isolated(CUPTI_13_0_0)
def test_a_stop_outlasts_a_launch_that_is_ending_the_budget(gpu):
    """Unsubscribing would crash a thread that is asleep in the callback."""
    monitor = cm.Monitor().start()
    gpu.graph(nodes=250_000)
    close = Callbacks.close

    def close_among_launches(callbacks):
        pool.submit(gpu.launch, linger_us=600_000)  # The graph launch has to wait for this one.
        wait_until(lambda: gpu.lingering)
        gpu.journal()
        pool.submit(gpu.graph)
        time.sleep(0.1)
        close(callbacks)

    with ThreadPoolExecutor(2) as pool:
        mock.patch.object(Callbacks, "close", close_among_launches).start()
        monitor.stop()
    calls = gpu.journal()
    assert "cuptiActivityDisable" not in calls[calls.index("cuptiUnsubscribe") :]


@pytest.mark.parametrize("work", ["kernels", "memsets", "dropped", "forced flushes"])
@isolated(CUPTI_13_0_0)
def test_all_that_fills_cupti_s_device_buffers_counts(gpu, work):
    memory = 1 << (16 if work == "dropped" else 30)
    with pytest.warns(cm.MonitorWarning), cm.Monitor("gpu", max_memory=memory) as first:
        if work == "forced flushes":
            for _ in range(2):
                first._recording.member.backend.flush(forced=True)
        elif work == "memsets":
            gpu.memset(8, count=210_000)
        else:
            gpu.launch(count=210_000)
        assert "ended early" not in str(first.drain().health)
        replay(gpu, 1000)
    assert "node" not in counts(first.trace)
    assert "ended early" in str(first.trace.health)


@isolated(CUPTI_13_0_0)
def test_a_budget_that_ends_while_the_gpu_is_behind_stays_spent(gpu):
    traced = []
    with pytest.warns(cm.MonitorWarning, match="can destroy"):
        for _ in range(2):
            with cm.Monitor("gpu") as monitor:
                gpu.graph(nodes=1000, count=250, duration=NEVER, running=True)
                gpu.release()
            traced.append(counts(monitor.trace)["node"])
    assert 175_000 < traced[0] <= 201_000
    assert traced[1] == 0


@isolated(CUPTI_13_0_0)
def test_detaching_renews_the_budget(gpu):
    for _ in range(3):
        monitor = cm.Monitor("gpu").start()
        replay(gpu, 100_000)
        assert counts(monitor.stop(detach=True)) == {"node": 100_000}


@isolated(CUPTI_13_0_0)
def test_starts_and_stops_force_no_flush(gpu):
    forced_flushes = note_flushes()
    for _ in range(5):
        with cm.Monitor() as monitor:
            replay(gpu, 1000)
        assert (counts(monitor.trace), monitor.trace.health.ok) == ({"node": 1000}, True)
    assert set(forced_flushes) == {False}


@isolated(CUPTI_13_0_0)
def test_a_launch_that_is_held_at_a_start_is_not_traced_once_the_budget_is_spent(gpu):
    with cm.Monitor("gpu"):
        gpu.launch(count=210_000)
    with (
        pytest.warns(cm.MonitorWarning),
        cm.Monitor("api_calls"),
        replaying(gpu, linger=0.005),
        cm.Monitor("gpu") as monitor,
    ):
        wait_until(lambda: ActivityKind.CONCURRENT_KERNEL not in gpu.enabled_kinds)
    assert not counts(monitor.trace)


@isolated(CUPTI_13_0_0)
def test_graphs_that_are_traced_whole_count_as_one(gpu):
    with pytest.warns(cm.MonitorWarning, match="can destroy"), cm.Monitor("graph") as monitor:
        gpu.graph(nodes=20, count=250_000)
        assert ActivityKind.GRAPH_TRACE not in gpu.enabled_kinds
    assert 175_000 < len(monitor.trace["graph_trace"]) <= 200_001
    assert (gpu.subscribers, gpu.enabled_kinds) == (0, set())


@pytest.mark.parametrize("detach", [False, True])
@isolated(28, CUPTI_13_0_0)
def test_a_monitor_from_before_cuda_lifts_the_limit_until_the_setting_is_lost(detach):
    gpu = Gpu(initialise=False)
    with cm.Monitor("gpu") as monitor:
        gpu.driver.cuInit(0)
        replay(gpu, 400_000)
        monitor.stop(detach=detach)
    if not detach:
        cm.cupti.finalize()
    assert (counts(monitor.trace), monitor.trace.health.ok) == ({"node": 400_000}, True)

    with pytest.warns(cm.MonitorWarning, match="can destroy"), cm.Monitor("gpu"):
        replay(gpu, 400_000)


@pytest.mark.parametrize("refused", [False, True])
@isolated(CUPTI_13_0_0)
def test_the_limit_stays_lifted_between_monitors(refused):
    gpu = Gpu(initialise=False)
    if refused:
        gpu.fail("cuptiActivitySetAttribute")
    cm.Monitor().start().stop()
    assert gpu.attribute(ActivityAttr.MEM_ALLOCATION_TYPE_HOST_PINNED) != refused
    gpu.driver.cuInit(0)
    with pytest.warns(cm.MonitorWarning) if refused else nullcontext(), cm.Monitor() as monitor:
        replay(gpu, 400_000)
    assert monitor.trace.health.ok != refused


@isolated(CUPTI_12, CLASSIC)
def test_other_releases_have_no_limit(gpu):
    with cm.Monitor("gpu") as monitor:
        replay(gpu, 400_000)
    assert (counts(monitor.trace), monitor.trace.health.ok) == ({"node": 400_000}, True)


@isolated(28, CUPTI_13_0_0)
def test_without_the_subscription_that_the_guard_needs_a_monitor_refuses(gpu, tmp_path):
    import_torch(tmp_path)
    profile_launches(gpu, 1)
    with pytest.raises(cm.UnavailableError, match="cannot be traced safely"):
        cm.Monitor().start()
    assert not gpu.enabled_kinds
    cm.Monitor("ranges").start().stop()
    profile_launches(gpu, 2)


@isolated(CUPTI_13_0_0)
def test_the_guard_outlives_a_torch_profiler_that_comes_after_a_monitor(gpu, tmp_path):
    import_torch(tmp_path)
    cm.Monitor().start().stop()
    profile_launches(gpu, 1)
    with pytest.warns(cm.MonitorWarning, match="can destroy"), cm.Monitor() as monitor:
        replay(gpu, 400_000)
    assert 100_000 < counts(monitor.trace)["node"] < 250_000
