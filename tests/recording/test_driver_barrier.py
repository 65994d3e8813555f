"""Changing kinds while another thread is in the driver.

The stand-in aborts where an old library would deadlock.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import ActivityKind, _driver, library
from cuda_monitor.recording.session import session
from cuda_monitor.recording.session.backend import Source
from cuda_monitor.recording.session.callbacks import Callbacks
from tests.recording.support import counts, in_threads, note_flushes, replaying, wait_until
from tests.recording.test_other_profilers import import_profiler, profile
from tests.standin import CLASSIC, CUPTI_12, CUPTI_13_0_0, V2
from tests.standin.isolation import isolated


def assert_next_monitor_is_exact_and_turns_all_off(gpu):
    with cm.Monitor() as later:
        gpu.graph("later", nodes=3)
    assert (counts(later.trace), later.trace.health.ok) == ({"later": 3}, True)
    assert (gpu.enabled_kinds, gpu.subscribers) == (set(), 0)


@pytest.mark.parametrize("kinds", ["gpu", "default", "graph", "full"])
@isolated(CUPTI_12, CUPTI_13_0_0)
def test_other_threads_wait_outside_while_tracing_is_turned_off(gpu, kinds):
    for _ in range(3):
        monitor = cm.Monitor(kinds).start()
        gpu.launch("mine")
        with replaying(gpu, linger=0.005):
            assert counts(monitor.stop())["mine"] == 1
            assert (gpu.enabled_kinds, gpu.subscribers) == (set(), 0)


@isolated(CUPTI_12)
def test_no_launch_is_under_way_while_kernels_are_enabled(gpu):
    with cm.Monitor("memsets"), replaying(gpu, linger=0.005):
        for _ in range(3):
            cm.Monitor("gpu").start().stop()
    assert gpu.settings.straddlers == 0


@isolated(CUPTI_12, CLASSIC)
def test_a_launch_that_slips_past_the_hold_blocks_no_later_record(gpu):
    cm.Monitor().start().stop()
    waits = []
    with ThreadPoolExecutor(1) as pool:
        launch = pool.submit(gpu.graph, "unseen", linger=1)
        wait_until(lambda: gpu.lingering)

        def wait_for_locks():
            """The launch does not yet hold the context's lock at the first wait."""
            if waits:
                launch.result()
            waits.append(launch.done())

        mock.patch.object(_driver, "wait_for_locks", wait_for_locks).start()
        monitor = cm.Monitor().start()
    gpu.launch("mine", count=3)
    trace = monitor.stop(timeout=2)
    assert gpu.settings.straddlers == 1
    assert (counts(trace), trace.health.ok) == ({"mine": 3}, True)


@isolated(CUPTI_12)
def test_the_gate_outlasts_the_monitor_that_wanted_calls(gpu):
    monitor = cm.Monitor(["memcpys"]).start()
    cm.Monitor("default").start().stop()
    with cm.Monitor("gpu") as inner, replaying(gpu, linger=0.005):
        inner.stop()
        assert ActivityKind.CONCURRENT_KERNEL not in gpu.enabled_kinds
    monitor.stop()
    assert gpu.enabled_kinds == set()


@isolated(CUPTI_12)
def test_tracing_stays_on_if_a_call_takes_too_long(gpu):
    monitor = cm.Monitor().start()
    gpu.launch("mine")
    with replaying(gpu, linger=2):
        assert counts(monitor.stop()) == {"mine": 1}
        assert ActivityKind.CONCURRENT_KERNEL in gpu.enabled_kinds
    gpu.launch("between")
    assert_next_monitor_is_exact_and_turns_all_off(gpu)


@isolated(CUPTI_12)
def test_no_flush_is_forced_for_later_work_while_tracing_stays_on(gpu):
    monitor = cm.Monitor().start()
    gpu.launch("mine")
    disable_all, forced_flushes = Source.disable_all, note_flushes()

    def hang_and_disable(source):
        gpu.hang("later")
        disable_all(source)

    mock.patch.object(Source, "disable_all", hang_and_disable).start()
    trace = monitor.stop()
    assert (counts(trace), trace.health.ok) == ({"mine": 1}, True)
    assert ActivityKind.CONCURRENT_KERNEL in gpu.enabled_kinds
    assert set(forced_flushes) == {False}
    mock.patch.object(Source, "disable_all", disable_all).start()
    gpu.release()
    assert_next_monitor_is_exact_and_turns_all_off(gpu)


@isolated(CUPTI_12)
def test_graph_level_tracing_that_was_left_on_hides_no_nodes_from_the_next_monitor(gpu):
    monitor = cm.Monitor("graph").start()
    gpu.hang()
    with pytest.warns(cm.MonitorWarning, match="had not finished"):
        monitor.stop(timeout=0.01)
    assert ActivityKind.GRAPH_TRACE in gpu.enabled_kinds
    gpu.release()
    assert_next_monitor_is_exact_and_turns_all_off(gpu)


@isolated(CUPTI_12)
def test_an_old_graph_ends_graph_level_tracing_behind_the_gate(gpu):
    old = gpu.instantiate()
    monitor = cm.Monitor("graph").start()
    with replaying(gpu, linger=0.005):
        gpu.graph("old", handle=old)
    with pytest.warns(cm.MonitorWarning, match="instantiated before"):
        assert counts(monitor.stop())["old"] == 1


@isolated(CUPTI_12, CLASSIC)
def test_an_old_graph_that_is_held_at_the_start_ends_graph_level_tracing(gpu):
    # The stand-in's driver has no locks.
    mock.patch.object(_driver, "wait_for_locks", lambda: time.sleep(0.05)).start()
    with cm.Monitor("api_calls"), replaying(gpu, linger=0.002):
        monitor = cm.Monitor("graph").start()
        with pytest.warns(cm.MonitorWarning, match="instantiated before"):
            wait_until(lambda: counts(monitor.drain())["other"])
    monitor.stop()


@isolated(CUPTI_12, CLASSIC)
def test_an_old_graph_that_outlasts_the_hold_leaves_the_guard_on(gpu):
    old, guard_graphs = gpu.instantiate(), Callbacks.guard_graphs

    def guard_and_replay(callbacks):
        guard_graphs(callbacks)
        in_threads(lambda: gpu.graph("early", handle=old))

    mock.patch.object(Callbacks, "guard_graphs", guard_and_replay).start()
    with pytest.warns(cm.MonitorWarning, match="instantiated"), cm.Monitor("graph") as monitor:
        gpu.graph("old", handle=old)
    assert counts(monitor.trace)["old"] == 1


@isolated(CUPTI_12)
def test_making_way_for_torch_profiler_uses_the_gate(gpu, tmp_path):
    profiler = import_profiler(tmp_path)
    monitor = cm.Monitor().start()
    with replaying(gpu, linger=0.005):
        profiler._prepare_profiler()
    assert profiler._disable_profiler() > 0
    gpu.launch("after")
    with pytest.warns(cm.MonitorWarning), pytest.raises(cm.UnavailableError, match="took over"):
        monitor.stop()
    assert counts(monitor.trace)["after"] == 1


@isolated(CUPTI_12)
def test_the_subscription_is_kept_from_torch_profiler_while_tracing_has_to_stay_on(gpu):
    mock.patch.object(session, "_HANDOVER_PATIENCE", 0.01).start()
    monitor = cm.Monitor().start()
    with replaying(gpu, linger=2), pytest.raises(cm.UnavailableError, match="cannot stop"):
        session.current().pause()
    assert gpu.subscribers == 1
    session.current().resume()
    gpu.launch("after")
    with pytest.warns(cm.MonitorWarning), pytest.raises(cm.UnavailableError, match="took over"):
        monitor.stop()
    assert (counts(monitor.trace)["after"], gpu.enabled_kinds) == (1, set())


@isolated(CUPTI_12)
def test_without_a_subscription_tracing_stays_on_while_work_is_unfinished(gpu, tmp_path):
    library.load()
    profile(import_profiler(tmp_path), gpu, 1)
    monitor = cm.Monitor().start()
    gpu.hang()
    with pytest.warns(cm.MonitorWarning, match="had not finished"):
        monitor.stop(timeout=0.01)
    assert ActivityKind.CONCURRENT_KERNEL in gpu.enabled_kinds
    gpu.release()
    with cm.Monitor() as later:
        gpu.launch("later")
    assert (counts(later.trace), gpu.enabled_kinds) == ({"later": 1}, set())


@isolated(V2, CUPTI_12)
def test_cupti_rests_while_kinds_change_and_hears_no_call_when_it_is_left(gpu):
    def new_calls():
        return [name.removeprefix("cupti").removesuffix("_v2") for name in gpu.journal()]

    monitor = cm.Monitor().start()
    calls = new_calls()
    assert "ActivityFlushPeriod" in calls[: calls.index("ActivityEnable")]
    monitor.stop()
    calls = new_calls()
    assert "ActivityFlushPeriod" in calls[: calls.index("ActivityDisable")]
    assert "EnableDomain" in calls[: calls.index("Unsubscribe")]
    assert gpu.settings.flush_period == 0
