"""`Subscriber` and the process-wide calls, against the stand-in."""

import ctypes
import time

import pytest

import cuda_monitor as cm
from cuda_monitor import cupti
from cuda_monitor.cupti import (
    ActivityAttr,
    ActivityKind,
    KernelFieldIds,
    Result,
    Subscriber,
    _calls,
)
from tests.standin import CLASSIC, CUPTI_12, V2
from tests.standin.isolation import isolated


def collecting(max_memory=1 << 20, **options):
    subscriber = Subscriber(**options)
    subscriber.set_user_defined_records()
    subscriber.collect_buffers(max_memory)
    return subscriber


def values(subscriber, kind, field, *, forced=False):
    """Flush, and read one field of each record. All records must be of this kind."""
    cupti.flush(forced=forced)
    found = []
    for data, layouts in subscriber.take_buffers():
        offset, size = layouts[kind].fields[field]
        starts = range(offset, len(data), layouts[kind].size)
        found += [int.from_bytes(data[at : at + size], "little") for at in starts]
    return found


def grids(subscriber, **options):
    return values(subscriber, ActivityKind.CONCURRENT_KERNEL, KernelFieldIds.GRID_X, **options)


@isolated(V2)
def test_version_and_result_strings(gpu):
    assert cupti.version() == V2
    assert cupti.result_string(Result.ERROR_NOT_READY) == "CUPTI_ERROR_NOT_READY"
    with pytest.raises(cm.CuptiError, match=r"cuptiGetResultString .*INVALID_PARAMETER"):
        cupti.result_string(12345)


@isolated(V2)
def test_a_sole_subscriber_is_named_to_the_next(gpu):
    with Subscriber("first tool") as first:
        for shared in (False, True):
            with pytest.raises(
                cm.CuptiError, match=r"MULTIPLE_SUBSCRIBERS.*first tool holds CUPTI"
            ):
                Subscriber(shared=shared)
        assert repr(first) == "<Subscriber, subscribed>"
    assert gpu.subscribers == 0
    assert repr(first) == "<Subscriber, unsubscribed>"
    first.unsubscribe()
    with pytest.raises(cm.Error, match="has unsubscribed"):
        first.timestamp()
    with Subscriber("x" * 1000), pytest.raises(cm.CuptiError, match="xxx holds"):
        Subscriber()


@isolated(CLASSIC, CUPTI_12)
def test_an_old_library_has_subscriptions_but_no_v2_records(gpu):
    with Subscriber() as subscriber:
        assert gpu.subscribers == 1
        with pytest.raises(cm.CuptiError, match="NOT_SUPPORTED"):
            subscriber.set_user_defined_records()


@isolated(V2)
def test_shared_subscribers_each_get_their_own_fields(gpu):
    with collecting(shared=True) as first, collecting(shared=True) as second:
        first.enable("concurrent_kernel", ["grid_x", "start"])
        second.enable(ActivityKind.CONCURRENT_KERNEL)
        gpu.launch(grid=5)
        cupti.flush()
        ((data, layouts),) = first.take_buffers()
        fields = {0: (0, 4), KernelFieldIds.GRID_X: (4, 4), KernelFieldIds.START: (8, 8)}
        assert layouts == {ActivityKind.CONCURRENT_KERNEL: cupti.RecordLayout(16, fields)}
        assert (len(data), data[4]) == (16, 5)
        first.disable("concurrent_kernel")
        gpu.launch(grid=6)
        assert (grids(first), grids(second)) == ([], [5, 6])
    assert not gpu.enabled_kinds


@isolated(V2)
def test_only_a_forced_flush_delivers_unfinished_work(gpu):
    with collecting() as subscriber:
        subscriber.enable("concurrent_kernel", "grid_x")
        gpu.launch(grid=2)
        gpu.hang()
        assert grids(subscriber) == []
        assert grids(subscriber, forced=True) == [2, 1]


@isolated(V2)
def test_enable_can_dump_what_exists(gpu):
    with collecting() as subscriber:
        subscriber.enable("stream", dump=True)
        assert values(subscriber, ActivityKind.STREAM, cupti.StreamFieldIds.STREAM_ID) == [7]


@isolated(V2)
def test_records_past_the_memory_bound_are_counted_and_collection_recovers(gpu):
    with collecting(16 << 10) as subscriber:
        subscriber.enable("concurrent_kernel", "grid_x")
        gpu.launch(count=5000)
        dropped = subscriber.dropped_records()
        assert 0 < dropped == 5000 - len(grids(subscriber))
        gpu.launch(grid=3)
        assert (grids(subscriber), subscriber.dropped_records()) == ([3], 0)


@isolated(V2)
def test_noisy_calls_are_off_until_asked_for(gpu):
    def recorded(subscriber, kind, functions):
        for function in functions:
            gpu.call(function)
        return [_calls.names(kind)[n] for n in values(subscriber, kind, cupti.ApiFieldIds.CBID)]

    for kind, noisy, usual in (
        (ActivityKind.RUNTIME, "cudaGetDevice", "cudaMalloc"),
        (ActivityKind.DRIVER, "cuKernelGetName", "cuMemAlloc"),
    ):
        with collecting() as subscriber:
            subscriber.enable(kind)
            assert recorded(subscriber, kind, [noisy, usual]) == [usual]
            subscriber.record_call(kind, noisy)
            subscriber.record_call(kind, usual, False)
            assert recorded(subscriber, kind, [noisy, usual]) == [noisy]
        with collecting() as subscriber:
            subscriber.enable(kind, noisy_calls=True)
            assert recorded(subscriber, kind, [noisy, usual]) == [noisy, usual]


@isolated(V2)
def test_attributes(gpu):
    with Subscriber() as subscriber:
        for attribute in ActivityAttr:
            subscriber.set_attribute(attribute.name.lower(), 1)
            assert subscriber.get_attribute(attribute) == 1
            subscriber.set_attribute(attribute, 0)
        subscriber.set_attribute("device_buffer_size", 1 << 40)
        assert subscriber.get_attribute("device_buffer_size") == 1 << 40
        for switch, attribute in (
            (subscriber.set_user_defined_records, ActivityAttr.USER_DEFINED_RECORDS),
            (subscriber.set_latency_timestamps, ActivityAttr.ENABLE_KERNEL_LATENCY_TIMESTAMPS),
            (subscriber.set_hardware_tracing, ActivityAttr.ENABLE_HES),
            (
                subscriber.set_event_device_timestamps,
                ActivityAttr.ENABLE_CUDA_EVENT_DEVICE_TIMESTAMPS,
            ),
        ):
            switch()
            assert gpu.attribute(attribute) == 1
            switch(False)
            assert gpu.attribute(attribute) == 0


@isolated(V2)
def test_the_clock_can_be_replaced_and_put_back(gpu):
    with Subscriber() as subscriber:
        subscriber.set_timestamp_callback(ctypes.CFUNCTYPE(ctypes.c_uint64)(lambda: 42))
        assert subscriber.timestamp() == 42
        subscriber.set_timestamp_callback(None)
        assert time.time_ns() <= subscriber.timestamp() <= time.time_ns()


@isolated(V2)
def test_external_ids_are_a_stack_for_each_kind(gpu):
    with Subscriber() as subscriber:
        subscriber.push_external_id(1)
        subscriber.push_external_id(2**64 - 1)
        subscriber.push_external_id(3, "custom1")
        assert [subscriber.pop_external_id() for _ in range(2)] == [2**64 - 1, 1]
        assert subscriber.pop_external_id("custom1") == 3
        with pytest.raises(cm.CuptiError, match="QUEUE_EMPTY"):
            subscriber.pop_external_id()


@isolated(V2)
def test_finalize_ends_every_subscription(gpu):
    with collecting() as subscriber:
        subscriber.enable("memcpy")
        cupti.finalize()
        assert gpu.subscribers == 0
        gpu.journal()
    assert gpu.journal() == [], "a handle was used after CUPTI had freed it"


@isolated(V2)
def test_every_failure_is_raised_with_its_function_s_name(gpu):
    subscriber = collecting()
    calls = {
        "cuptiGetVersion": cupti.version,
        "cuptiFinalize": cupti.finalize,
        "cuptiActivityFlushAll": cupti.flush,
        "cuptiSubscribe_v2": Subscriber,
        "cuptiGetTimestamp_v2": subscriber.timestamp,
        "cuptiActivityGetAttribute_v2": lambda: subscriber.get_attribute("enable_hes"),
        "cuptiActivitySetAttribute_v2": subscriber.set_hardware_tracing,
        "cuptiActivityRegisterCallbacks_v2": lambda: subscriber.set_buffer_callbacks(8, 8),
        "cuptiActivityEnable_v2": lambda: subscriber.enable("memcpy"),
        "cuptiActivityEnableAndDump_v2": lambda: subscriber.enable("device", dump=True),
        "cuptiActivityDisable_v2": lambda: subscriber.disable("memcpy"),
        "cuptiActivityEnableRuntimeApi_v2": lambda: subscriber.record_call("runtime", 1),
        "cuptiActivityEnableDriverApi_v2": lambda: subscriber.record_call("driver", 1),
        "cuptiActivityGetNumDroppedRecords_v2": subscriber.dropped_records,
        "cuptiActivityPushExternalCorrelationId_v2": lambda: subscriber.push_external_id(1),
        "cuptiActivityPopExternalCorrelationId_v2": subscriber.pop_external_id,
        "cuptiEnableCallback": lambda: subscriber.add_handler("runtime_api", 1, print),
        "cuptiEnableDomain": lambda: subscriber.add_handler("runtime_api", None, print),
        "cuptiUnsubscribe": subscriber.unsubscribe,
    }
    for function, call in calls.items():
        gpu.fail(function, Result.ERROR_HARDWARE)
        with pytest.raises(cm.CuptiError) as caught:
            call()
        assert (caught.value.function, caught.value.result) == (function, "CUPTI_ERROR_HARDWARE")


@isolated(V2)
def test_bad_arguments_never_reach_cupti(gpu):
    with Subscriber() as subscriber:
        gpu.journal()
        for call, *arguments, hint in (
            (subscriber.enable, "memcopy", "memcpy"),
            (subscriber.enable, "memcpy", ["byts"], "bytes"),
            (subscriber.get_attribute, "enable_hez", "enable_hes"),
            (subscriber.set_attribute, "enable_hes", 256, "8-bit"),
            (subscriber.set_attribute, "enable_hes", -1, "8-bit"),
            (subscriber.set_attribute, "enable_hes", "yes", "8-bit"),
            (subscriber.record_call, "memcpy", 1, "RUNTIME and DRIVER"),
            (subscriber.record_call, "runtime", -1, "-1"),
            (subscriber.record_call, "runtime", 1.5, "1.5"),
            (subscriber.push_external_id, -1, "-1"),
            (subscriber.set_buffer_callbacks, print, print, "native"),
            (subscriber.set_timestamp_callback, time.time_ns, "native"),
            (subscriber.add_handler, "runtime_api", None, 3, "3"),
            (subscriber.add_handler, "nvtx", "mark", print, "whole number"),
            (subscriber.add_handler, "nvtx", -1, print, "-1"),
            (subscriber.remove_handler, "resource", None, print, "was not added"),
            (subscriber.collect_buffers, 0, "above 0"),
            (subscriber.take_buffers, "collect_buffers"),
        ):
            with pytest.raises(cm.Error, match=hint):
                call(*arguments)
        assert gpu.journal() == []
