"""Python handlers of subscriber callbacks."""

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import Callback, CallbackDomain, CallbackSite, ResourceCallback, Subscriber
from tests.standin import V2
from tests.standin.isolation import isolated, run_script


@isolated()
def test_handlers_see_a_launch_enter_and_leave_both_layers(gpu):
    seen = []
    with Subscriber() as subscriber:
        subscriber.add_handler("runtime_api", "cudaLaunchKernel", seen.append)
        subscriber.add_handler(CallbackDomain.DRIVER_API, None, seen.append)
        gpu.launch("add")
        gpu.copy(8)
    gpu.launch("too late")
    assert [(call.function, call.site) for call in seen] == [
        ("cudaLaunchKernel", CallbackSite.ENTER),
        ("cuLaunchKernel", CallbackSite.ENTER),
        ("cuLaunchKernel", CallbackSite.EXIT),
        ("cudaLaunchKernel", CallbackSite.EXIT),
    ]
    assert {(call.symbol, call.correlation_id) for call in seen} == {("add", 1)}


@isolated(V2)
def test_only_kernel_launches_have_a_symbol_and_only_calls_have_details(gpu):
    seen = []
    with Subscriber() as subscriber:
        subscriber.add_handler("runtime_api", None, seen.append)
        subscriber.add_handler("resource", "stream_created", seen.append)
        gpu.graph()
        gpu.copy(8)
        gpu.notify(CallbackDomain.RESOURCE, ResourceCallback.STREAM_CREATED)
        gpu.notify(CallbackDomain.RESOURCE, ResourceCallback.MODULE_LOADED)
    assert [call.symbol for call in seen] == [None] * 5
    assert seen[-1] == Callback(CallbackDomain.RESOURCE, ResourceCallback.STREAM_CREATED)


@isolated(V2)
def test_what_a_handler_raises_stops_no_other(gpu):
    def interrupt(call):
        raise KeyboardInterrupt

    seen = []
    with Subscriber() as subscriber:
        for handler in (lambda call: 1 / 0, interrupt, seen.append):
            subscriber.add_handler("runtime_api", "cudaFree", handler)
        with pytest.warns(cm.MonitorWarning, match="ZeroDivisionError|KeyboardInterrupt"):
            gpu.call("cudaFree")
    assert len(seen) == 2


@isolated(V2)
def test_removing_a_handler_leaves_the_others(gpu):
    whole, first, second = [], [], []

    def counts_after_a_call():
        gpu.call("cudaFree")
        return len(whole) // 2, len(first) // 2, len(second) // 2

    with Subscriber() as subscriber:
        added = [(None, whole.append), ("cudaFree", first.append), ("cudaFree", second.append)]
        for callback, handler in added:
            subscriber.add_handler("runtime_api", callback, handler)
        assert counts_after_a_call() == (1, 1, 1)
        for entry, expected in zip(added, [(1, 2, 2), (1, 2, 3), (1, 2, 3)], strict=True):
            subscriber.remove_handler("runtime_api", *entry)
            assert counts_after_a_call() == expected


@isolated(V2)
def test_a_handler_may_unsubscribe(gpu):
    subscriber = Subscriber()
    subscriber.add_handler("runtime_api", None, lambda call: subscriber.unsubscribe())
    gpu.launch(count=2)
    assert gpu.subscribers == 0


def test_handlers_end_before_the_interpreter_does():
    done = run_script("""
        import atexit

        gpu = Gpu()
        cm.cupti.Subscriber().add_handler("runtime_api", None, print)
        print(gpu.subscribers)
        atexit._run_exitfuncs()
        print(gpu.subscribers)
    """)
    assert done.stdout.split() == ["1", "0"], done.stderr
