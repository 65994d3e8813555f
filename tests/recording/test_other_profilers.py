"""Other tools that use CUPTI."""

import importlib
import os
import sys
from types import SimpleNamespace

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import Subscriber
from tests.recording.support import counts, launch_scopes
from tests.standin import V2
from tests.standin.isolation import isolated
from tests.standin.rival import Rival

PROFILER = """
from tests.standin.rival import Rival

_rival = Rival()
_is_profiler_enabled = False

def _prepare_profiler():
    global _is_profiler_enabled
    _rival.start()
    _is_profiler_enabled = True

def _disable_profiler():
    global _is_profiler_enabled
    _is_profiler_enabled = False
    return _rival.stop()
"""


def import_profiler(folder):
    """A torch that has only the two functions through which its profiler starts and stops."""
    (folder / "torch/autograd").mkdir(parents=True)
    (folder / "torch/__init__.py").touch()
    (folder / "torch/autograd/profiler.py").write_text(PROFILER)
    sys.path.insert(0, str(folder))
    return importlib.import_module("torch.autograd.profiler")


def profile(profiler, gpu, kernels):
    profiler._prepare_profiler()
    gpu.launch("theirs", kernels)
    assert profiler._disable_profiler() == kernels


@isolated()
def test_torch_profiler_before_and_after_a_monitor(gpu, tmp_path):
    profiler = import_profiler(tmp_path)
    for records in (gpu.records, "classic", "classic"):
        with cm.Monitor() as monitor, cm.scope("step"):
            gpu.launch("ours")
            gpu.call("cudaEventRecord")
        trace = monitor.trace
        assert (launch_scopes(trace), len(trace.api_calls)) == ({"ours": "step"}, 1)
        assert trace.info.records == records
        profile(profiler, gpu, 3)


@isolated()
def test_a_running_torch_profiler_is_named_and_keeps_its_records(gpu, tmp_path):
    profiler = import_profiler(tmp_path)
    profiler._prepare_profiler()
    gpu.launch()
    with pytest.raises(cm.UnavailableError, match=r"torch\.profiler is using CUPTI"):
        cm.Monitor().start()
    assert profiler._disable_profiler() == 1


@isolated()
def test_monitors_make_way_for_torch_profiler_and_go_on_after_it(gpu, tmp_path):
    monitors = [cm.Monitor().start(), cm.Monitor().start()]
    profiler = import_profiler(tmp_path)
    with cm.scope("step"):
        gpu.spin(0.01, "before")
        profile(profiler, gpu, 2)
        gpu.launch("after")
    for monitor in monitors:
        with (
            pytest.warns(cm.MonitorWarning, match="that GPU work is missing"),
            pytest.raises(cm.UnavailableError, match=r"torch\.profiler took over"),
        ):
            monitor.stop()
        assert launch_scopes(monitor.trace) == {"before": "step", "after": "step"}
        assert monitor.trace.health.unknown == 0


@isolated(V2)
def test_a_monitor_can_drain_and_stop_while_it_has_made_way(gpu, tmp_path):
    profiler = import_profiler(tmp_path)
    monitor = cm.Monitor().start()
    gpu.launch("ours")
    profiler._prepare_profiler()
    gpu.launch("theirs")
    with pytest.warns(cm.MonitorWarning), pytest.raises(cm.UnavailableError):
        assert counts(monitor.drain()) == {"ours": 1}
        monitor.stop(detach=True)
    assert profiler._disable_profiler() == 1
    assert not gpu.enabled_kinds


@isolated()
def test_an_unknown_tool_at_work_keeps_its_records(gpu):
    rival = Rival()
    rival.start()
    gpu.launch()
    with pytest.raises(cm.UnavailableError, match=r"(?i)another tool is using CUPTI"):
        cm.Monitor().start()
    assert rival.stop() == 1


@isolated(V2)
def test_a_tool_that_holds_the_subscription_is_named(gpu):
    jax = SimpleNamespace(_profile_state=SimpleNamespace(profile_session=1))
    proton = SimpleNamespace(flags=SimpleNamespace(profiling_on=True))
    with Subscriber("Some Tracer") as holder:
        holder.set_user_defined_records()
        holder.enable("memcpy")
        for tool, where, key, value in (
            ("Some Tracer", {}, "", None),
            ("Proton", sys.modules, "triton.profiler.flags", proton),
            ("jax.profiler", sys.modules, "jax._src.profiler", jax),
            ("Nsight Systems", os.environ, "CUDA_INJECTION64_PATH", "libToolsInjection64.so"),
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
