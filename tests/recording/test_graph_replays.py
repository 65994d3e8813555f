"""Graph replays whose work CUPTI does not record, and replays that we fold into one row."""

import ctypes
import threading
from unittest import mock

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import ActivityKind
from cuda_monitor.recording.instruments.graph_replays import GraphReplayInstrument
from cuda_monitor.recording.session import session
from cuda_monitor.tables import schema
from tests.recording.support import counts, flush_only_on_request, wait_until
from tests.standin import CLASSIC, V2
from tests.standin.isolation import isolated

MS = 1_000_000
HIDDEN = "did not record some kernels"


def allocations(gpu):
    """How often memory for markers has been allocated."""
    return ctypes.c_uint64.in_dll(gpu.driver, "standin_allocations").value


def busy_ms(trace):
    return trace.utilization().busy_ns[0] / MS


@pytest.mark.parametrize("preset", ["gpu", "default"])
@pytest.mark.parametrize(("nodes", "replays"), [(1, 5), (2, 1), (3, 100)])
@isolated()
def test_busy_time_covers_what_an_older_graph_hides(gpu, preset, nodes, replays):
    old = gpu.instantiate()
    with pytest.warns(cm.MonitorWarning, match=HIDDEN), cm.Monitor(preset) as monitor:
        gpu.launch("ahead", duration=1000 * MS)
        with cm.scope("replay"):
            gpu.graph(nodes=nodes, count=replays, handle=old, hidden_ns=20 * MS)
        gpu.memset(1)
    trace = monitor.trace
    assert counts(trace) == {"ahead": 1, "node": nodes * replays}
    assert busy_ms(trace) == pytest.approx(1000 + 20 * replays, abs=0.1)
    assert (len(trace.memsets), len(trace["graph_trace"])) == (1, replays)
    assert trace.summary(by="graph")["count"].tolist() == [replays]
    if preset == "default":
        assert set(trace.scopes(trace["graph_trace"])) == {"replay"}


@isolated()
def test_one_replay_that_launches_a_graph_from_the_device_is_covered(gpu):
    with pytest.warns(cm.MonitorWarning, match=HIDDEN), cm.Monitor() as monitor:
        launcher = gpu.instantiate()
        gpu.instantiate(device_launch=True)
        gpu.graph(handle=launcher, hidden_ns=500 * MS)
    assert 400 < busy_ms(monitor.trace) < 501


@isolated()
def test_one_late_marker_is_not_taken_for_hidden_work(gpu):
    old = gpu.instantiate()
    with cm.Monitor() as monitor:
        gpu.graph(handle=old, hidden_ns=50 * MS)
        gpu.graph(handle=old, count=9)
    assert monitor.trace.health.ok
    assert (len(monitor.trace.memsets), "graph_trace" in monitor.trace.kinds) == (0, False)


@isolated()
def test_plain_graphs_get_no_markers_once_they_are_known(gpu):
    def markers_after(handle):
        with cm.Monitor("gpu") as inner:
            gpu.graph(nodes=2, handle=handle)
        return gpu.cupti.standin_nested_memsets(), len(inner.trace.memsets)

    old = gpu.instantiate()
    with cm.Monitor("gpu") as monitor:
        assert markers_after(gpu.instantiate()) == (0, 0)
        assert markers_after(old) == (1, 0)
        gpu.graph(nodes=2, count=40, handle=old)
        assert len(monitor.drain().memsets) == 0
        assert markers_after(old) == (41, 0)


@isolated()
def test_a_monitor_that_could_not_tell_markers_from_memsets_gets_none(gpu):
    old = gpu.instantiate()
    with cm.Monitor() as outer, cm.Monitor({"memsets": ["start", "end"]}) as inner:
        gpu.graph(handle=old)
    assert len(outer.trace.memsets) == len(inner.trace.memsets) == 0


@isolated(V2)
def test_memory_that_a_reset_freed_is_not_written_to(gpu):
    old = gpu.instantiate()
    with cm.Monitor():
        gpu.graph(handle=old, count=3)
        assert allocations(gpu) == 1
        ctypes.c_uint64.in_dll(gpu.driver, "standin_buffer_id").value += 1
        gpu.graph(handle=old, count=3)
        assert allocations(gpu) == 2


@pytest.mark.parametrize(("blocked_seconds", "stays_subscribed"), [(0.4, False), (4, True)])
@isolated(V2)
def test_stop_never_unsubscribes_under_a_blocked_marker(gpu, blocked_seconds, stays_subscribed):
    old = gpu.instantiate()
    ctypes.c_uint.in_dll(gpu.cupti, "standin_nested_memset_us").value = int(blocked_seconds * 1e6)
    replay = threading.Thread(target=gpu.graph, kwargs={"handle": old})
    with cm.Monitor():
        replay.start()
        wait_until(lambda: allocations(gpu))
    assert bool(session.current()._backends) == stays_subscribed
    assert gpu.cupti.standin_nested_memsets() == (not stays_subscribed)
    replay.join()
    with cm.Monitor() as later:
        gpu.launch()
    assert (counts(later.trace), session.current()._backends) == ({"tiny": 1}, [])


@isolated(V2)
def test_a_replay_gets_no_marker_if_a_callback_was_turned_off_during_its_launch(gpu):
    old = gpu.instantiate()
    replay = threading.Thread(target=gpu.graph, kwargs={"handle": old, "linger": 0.5})
    with cm.Monitor("gpu"), cm.cupti.Subscriber(shared=True) as other:
        replay.start()
        wait_until(lambda: ctypes.c_int.in_dll(gpu.cupti, "standin_lingering").value)
        other._switch(cm.cupti.CallbackDomain.DRIVER_API, None, False)
        replay.join()
        assert gpu.cupti.standin_nested_memsets() == 0
        gpu.graph(handle=old)
        assert gpu.cupti.standin_nested_memsets() == 1


@isolated(V2)
def test_a_marker_whose_log_rows_came_too_late_is_taken_out(gpu):
    old, take = gpu.instantiate(), GraphReplayInstrument.take

    def take_without_the_log(instrument, draft):
        draft.logged["marked_replays"] = draft.logged["marked_replays"][:0]
        take(instrument, draft)

    mock.patch.object(GraphReplayInstrument, "take", take_without_the_log).start()
    with cm.Monitor() as monitor:
        gpu.graph(handle=old, count=2)
        gpu.memset(1)
    assert (gpu.cupti.standin_nested_memsets(), len(monitor.trace.memsets)) == (2, 1)


@isolated()
def test_the_body_of_a_conditional_node_has_its_replay_s_scope(gpu):
    with cm.Monitor() as monitor:
        loop = gpu.instantiate(conditional=True)
        for name in "ab":
            with cm.scope(name):
                gpu.graph(handle=loop, body_turns=4)
    trace = monitor.trace
    assert (counts(trace), trace.health.ok) == ({"node": 2, "body": 8}, True)
    assert trace.scopes(trace.kernels).tolist() == list("aaaaabbbbb")


@isolated(V2, CLASSIC)
def test_whole_graphs_cost_later_monitors_no_nodes(gpu):
    with cm.Monitor("graph") as whole, cm.scope("step"):
        gpu.launch()
        gpu.graph(nodes=3, count=2)
    assert counts(whole.trace) == {"tiny": 1}
    assert whole.trace.kernels.dtype == schema.dtype("kernels")
    assert whole.trace.scopes(whole.trace["graph_trace"]).tolist() == ["step", "step"]
    with cm.Monitor() as later:
        gpu.graph(nodes=3)
    assert counts(later.trace) == {"node": 3}


@isolated(V2)
def test_a_folded_replay_spans_its_nodes_though_they_come_in_two_batches(gpu):
    flush_only_on_request()
    old = gpu.instantiate()
    with cm.Monitor(["graph_trace"], max_memory=1 << 20) as monitor:
        assert ActivityKind.GRAPH_TRACE not in gpu.enabled_kinds
        gpu.launch(duration=1000 * MS)
        gpu.graph(nodes=1000, handle=old)
        gpu.hang()  # This holds back the buffer with the last nodes.
        first = monitor.drain()
        gpu.release()
    (replay,) = cm.concat([first, monitor.trace])["graph_trace"]
    assert replay.end - replay.start == 1000 * 100
    assert set(monitor.trace.kinds) == {"graph_trace"}
