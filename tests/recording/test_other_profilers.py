"""Other tools that use CUPTI."""

import os
import sys
import time
from types import ModuleType, SimpleNamespace

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import ActivityKind, Subscriber
from cuda_monitor.recording.session import other_profilers
from tests.recording.support import counts, launch_scopes, wait_until
from tests.standin import V2
from tests.standin.isolation import isolated
from tests.standin.rival import Rival
from tests.standin.torch_profiler import Profile, import_torch, profile_launches

KERNEL = ActivityKind.CONCURRENT_KERNEL


def assert_records_a_step(gpu):
    began = time.time_ns()
    with cm.Monitor() as monitor, cm.scope("step"):
        gpu.launch("ours", duration=5000)
        gpu.call("cudaEventRecord")
    trace = monitor.trace
    assert (launch_scopes(trace), len(trace.api_calls)) == ({"ours": "step"}, 1)
    assert began <= trace.kernels.start[0] <= time.time_ns()
    return trace


@pytest.mark.parametrize("first", ["torch.profiler", "monitor"])
@isolated()
def test_torch_profiler_and_monitors_take_turns_each_with_its_own_clock(gpu, tmp_path, first):
    import_torch(tmp_path)
    if first == "monitor":
        assert assert_records_a_step(gpu).info.records == gpu.records
    for _ in range(2):
        profile_launches(gpu, 3)
        trace = assert_records_a_step(gpu)
        assert trace.info.records == "classic"
    # The driver's name shows that the calls were logged, which needs the subscription.
    launch = "cuLaunchKernel" if first == "monitor" else "cudaLaunchKernel"
    assert trace.names(trace.api_calls)[0] == launch


@pytest.mark.parametrize("monitored_before", [False, True])
@isolated()
def test_a_running_torch_profiler_is_named_and_keeps_its_records(gpu, tmp_path, monitored_before):
    import_torch(tmp_path)
    if monitored_before:
        assert_records_a_step(gpu)
    with Profile() as profile:
        gpu.launch()
        with pytest.raises(cm.UnavailableError, match=r"torch\.profiler is using CUPTI"):
            cm.Monitor().start()
    assert profile.kineto_results == 1
    assert_records_a_step(gpu)


@isolated()
def test_monitors_make_way_for_torch_profiler_and_go_on_after_it(gpu, tmp_path):
    monitors = [cm.Monitor().start(), cm.Monitor().start()]
    import_torch(tmp_path)
    with cm.scope("step"):
        gpu.spin(0.01, "before")
        profile_launches(gpu, 2)
        gpu.launch("after")
    for monitor in monitors:
        with pytest.warns(cm.MonitorWarning, match=r"torch\.profiler had CUPTI"):
            trace = monitor.stop()
        assert launch_scopes(trace) == {"before": "step", "after": "step"}
        assert (trace.health.unknown, trace.health.ok) == (0, False)


@pytest.mark.parametrize("outermost", ["profiler", "monitor"])
@isolated()
def test_a_profile_of_the_cpu_alone_leaves_no_gap(gpu, tmp_path, outermost):
    import_torch(tmp_path)
    monitor, profile = cm.Monitor(), Profile(gpu=False)
    outer, inner = (monitor, profile) if outermost == "monitor" else (profile, monitor)
    with outer, inner, cm.scope("step"):
        gpu.launch(count=3)
    assert (counts(monitor.trace), monitor.trace.health.ok) == ({"tiny": 3}, True)
    assert launch_scopes(monitor.trace) == {"tiny": "step"}
    profile_launches(gpu, 2)


@pytest.mark.parametrize("subscribed_first", [False, True])
@isolated()
def test_on_demand_tracing_gets_its_records_and_leaves_a_known_gap(gpu, tmp_path, subscribed_first):
    kineto = import_torch(tmp_path)
    if subscribed_first:
        profile_launches(gpu, 1)
    with pytest.warns(cm.MonitorWarning, match="had CUPTI"), cm.Monitor() as monitor:
        member = monitor._recording.member
        gpu.launch("before")
        kineto.kineto_on_demand(True)
        wait_until(lambda: member.gap and KERNEL in gpu.enabled_kinds)
        gpu.launch("theirs", 4)
        assert kineto.kineto_on_demand(False) == 4
        wait_until(lambda: not member.gap)
        gpu.launch("after")
    assert counts(monitor.trace) == {"before": 1, "after": 1}


@isolated(V2)
def test_a_monitor_can_drain_and_stop_while_it_has_made_way(gpu, tmp_path):
    import_torch(tmp_path)
    monitor = cm.Monitor().start()
    gpu.launch("ours")
    with Profile() as profile, pytest.warns(cm.MonitorWarning):
        gpu.launch("theirs")
        assert counts(monitor.drain()) == {"ours": 1}
        assert "had CUPTI" in str(monitor.stop(detach=True).health)
    assert (profile.kineto_results, gpu.enabled_kinds) == (1, set())


@isolated()
def test_a_watch_waits_for_a_profiler_that_was_there_first(gpu, tmp_path):
    import_torch(tmp_path)
    with pytest.warns(cm.MonitorWarning, match="had CUPTI"):
        with Profile() as profile:
            watch = cm.Watch().start()
            gpu.launch("theirs", 2)
        wait_until(lambda: not watch._monitor._recording.member.gap)
        gpu.launch("ours")
        watch.stop()
    assert (profile.kineto_results, watch.stats().name.tolist()) == (2, ["ours"])


@pytest.mark.parametrize("with_torch", [False, True])
@pytest.mark.parametrize("is_tracing", [False, True])
@isolated()
def test_an_unknown_tool_keeps_its_records(gpu, tmp_path, with_torch, is_tracing):
    if with_torch:
        import_torch(tmp_path)
    rival = Rival()
    rival.start()
    if not is_tracing:
        rival.stop()
    gpu.launch()
    with pytest.raises(cm.UnavailableError, match=r"(?i)another tool is using CUPTI"):
        cm.Monitor().start()
    with pytest.warns(cm.MonitorWarning), cm.Watch() as watch:
        gpu.launch()
    assert "another tool had CUPTI" in str(watch.trace.health)
    assert rival.stop() == 2 * is_tracing


@isolated()
def test_monitors_make_way_for_the_profiler_of_jax(gpu):
    class ProfilerSession:
        def __init__(self):
            self.subscriber = Subscriber("XLA")

        def stop_and_export(self, folder):
            self.subscriber.unsubscribe()
            return folder

    jax = ModuleType("jax._src.profiler")
    jax._profiler = SimpleNamespace(ProfilerSession=ProfilerSession)
    other_profilers._wrap_jax(jax)
    with pytest.warns(cm.MonitorWarning, match=r"jax\.profiler had"), cm.Monitor() as monitor:
        gpu.launch("before")
        session = jax._profiler.ProfilerSession()
        gpu.launch("theirs")
        assert session.stop_and_export("folder") == "folder"
        gpu.launch("after")
    assert counts(monitor.trace) == {"before": 1, "after": 1}


@isolated(V2)
def test_a_tool_that_holds_the_subscription_is_named(gpu):
    jax = SimpleNamespace(_profile_state=SimpleNamespace(profile_session=1))
    proton = SimpleNamespace(flags=SimpleNamespace(profiling_on=True))
    with Subscriber("Some Tracer") as holder:
        holder.set_user_defined_records()
        holder.enable("memcpy")
        for tool, where, key, value in (
            ("Some Tracer", {}, "", None),
            ("Nsight Systems", os.environ, "CUDA_INJECTION64_PATH", "libToolsInjection64.so"),
            ("Proton", sys.modules, "triton.profiler.flags", proton),
            ("jax.profiler", sys.modules, "jax._src.profiler", jax),
        ):
            where[key] = value
            with pytest.raises(cm.UnavailableError, match=f"{tool} is using CUPTI"):
                cm.Monitor().start()


@isolated(V2)
def test_a_shared_subscriber_keeps_the_times_of_its_running_work(gpu):
    with Subscriber(shared=True) as other:
        other.set_user_defined_records()
        other.collect_buffers()
        other.enable("concurrent_kernel", "end")
        monitor = cm.Monitor().start()
        gpu.hang()
        with pytest.warns(cm.MonitorWarning):
            monitor.stop(timeout=0)
        assert other.take_buffers() == []
        gpu.release()
        cm.cupti.flush()
        assert len(other.take_buffers()) == 1
