"""Every call of `cuda_monitor.cupti`, against the real library."""

import ctypes
import threading
import time

import pytest
from cuda.bindings import driver

import cuda_monitor as cm
from cuda_monitor import cupti
from cuda_monitor.cupti import ActivityAttr, ActivityKind, CallbackSite, Subscriber
from cuda_monitor.cupti._calls import names as call_names
from cuda_monitor.cupti._records import FAMILY_OF
from tests.gpu.checks import assert_recorded, check_all, monitor_warnings
from tests.gpu.workloads import Gpu, check

pytestmark = pytest.mark.gpu(v2=True)

KERNEL = ActivityKind.CONCURRENT_KERNEL


def collecting(name="test", **options):
    subscriber = Subscriber(name, **options)
    subscriber.set_user_defined_records()
    subscriber.collect_buffers()
    return subscriber


def parse(buffer):
    """`(kind, {field: its bytes as an integer})` for each record."""
    at = 0
    while at < len(buffer.data):
        kind = ActivityKind(int.from_bytes(buffer.data[at : at + 4], "little"))
        layout, fields = buffer.layouts[kind], FAMILY_OF[kind].fields
        record = buffer.data[at : at + layout.size]
        at += layout.size
        yield (
            kind,
            {
                fields(field).name.lower(): int.from_bytes(record[offset : offset + size], "little")
                for field, (offset, size) in layout.fields.items()
            },
        )


def take(subscriber, gpu):
    """The records of all work so far, by kind."""
    gpu.sync()
    cupti.flush()
    cupti.flush(forced=True)
    records = {}
    for buffer in subscriber.take_buffers():
        for kind, record in parse(buffer):
            records.setdefault(kind, []).append(record)
    return records


def values(records, field):
    return [record[field] for record in records]


@pytest.mark.gpu(v2=False, cupti12=True)
def test_version_result_strings_and_handlers_on_any_copy(libcupti):
    assert cupti.version() == libcupti.version
    assert cupti.result_string(cupti.Result.ERROR_INVALID_KIND) == "CUPTI_ERROR_INVALID_KIND"

    gpu = Gpu()
    launches, everything, streams = [], [], []

    def faulty(event):
        raise KeyError("a fault in the handler")

    with Subscriber() as subscriber, monitor_warnings() as warned:
        subscriber.add_handler("driver_api", "cuLaunchKernel", faulty)
        subscriber.add_handler("driver_api", "cuLaunchKernel", launches.append)
        subscriber.add_handler("driver_api", None, everything.append)
        subscriber.add_handler("resource", "stream_created", streams.append)
        gpu.launch()
        gpu.new_stream()
        subscriber.remove_handler("driver_api", "cuLaunchKernel", faulty)
        subscriber.remove_handler("driver_api", None, everything.append)
        gpu.launch()
        subscriber.remove_handler("driver_api", "cuLaunchKernel", launches.append)
        gpu.launch()
    gpu.new_stream()

    assert [event.site for event in launches] == 2 * [CallbackSite.ENTER, CallbackSite.EXIT]
    assert {(event.function, event.symbol) for event in launches} == {("cuLaunchKernel", "tiny")}
    assert launches[0].correlation_id == launches[1].correlation_id < launches[2].correlation_id
    called = [event.function for event in everything if event.site == CallbackSite.ENTER]
    assert called.count("cuLaunchKernel") == called.count("cuStreamCreate") == 1
    assert [event.id for event in streams] == [cupti.ResourceCallback.STREAM_CREATED]
    assert ["a fault in the handler" in text for text in warned] == [True, True]
    assert gpu.count() == 3


def test_enable_disable_dump_and_flush():
    gpu = Gpu()
    subscriber = collecting()

    def selected_fields():
        subscriber.enable(KERNEL, ["start", "end", cupti.KernelFieldIds.GRID_X])
        before = subscriber.timestamp()
        gpu.launch(count=3, grid=17)
        kernels = take(subscriber, gpu)[KERNEL]
        assert values(kernels, "grid_x") == [17, 17, 17]
        assert set(kernels[0]) == {"kind", "start", "end", "grid_x"}
        assert before - 10**6 < kernels[0]["start"] < subscriber.timestamp() + 10**6
        assert abs(subscriber.timestamp() - time.time_ns()) < 10**9

    def a_failing_call():
        with pytest.raises(cm.CuptiError) as caught:
            subscriber.enable(KERNEL)
        assert caught.value.function == "cuptiActivityEnable_v2"
        assert caught.value.result == "CUPTI_ERROR_INVALID_OPERATION"

    def only_a_forced_flush_gives_a_running_kernel():
        with gpu.blocked(limit=10):
            cupti.flush()
            assert subscriber.take_buffers() == []
            cupti.flush(forced=True)
            (buffer,) = subscriber.take_buffers()
        assert [record["end"] for _, record in parse(buffer)] == [0]

    def disabled_then_with_all_fields():
        gpu.sync()
        subscriber.disable(KERNEL)
        gpu.launch()
        assert take(subscriber, gpu) == {}
        subscriber.enable(KERNEL)
        gpu.launch(block=96, shared=512)
        (kernel,) = take(subscriber, gpu)[KERNEL]
        assert (kernel["block_x"], kernel["dynamic_shared_memory"]) == (96, 512)
        assert ctypes.string_at(kernel["name"]) == b"tiny"

    def dump():
        subscriber.enable("device", ["id", "num_multiprocessors"], dump=True)
        attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        expected = check(driver.cuDeviceGetAttribute(attribute, gpu.device))
        devices = take(subscriber, gpu)[ActivityKind.DEVICE]
        assert expected in values(devices, "num_multiprocessors")

    def unsubscribed():
        subscriber.unsubscribe()
        with pytest.raises(cm.Error, match="unsubscribed"):
            subscriber.timestamp()
        with collecting() as again:
            again.enable(KERNEL, ["grid_x"])
            gpu.launch(grid=5)
            assert values(take(again, gpu)[KERNEL], "grid_x") == [5]

    check_all(
        selected_fields,
        a_failing_call,
        only_a_forced_flush_gives_a_running_kernel,
        disabled_then_with_all_fields,
        dump,
        unsubscribed,
    )


def test_attributes():
    gpu = Gpu()
    subscriber = collecting()

    def each_is_read_or_refused_by_name():
        read, refused = {}, {}
        for attribute in ActivityAttr:
            try:
                read[attribute.name] = subscriber.get_attribute(attribute)
            except cm.CuptiError as error:
                assert attribute.name in str(error)
                refused[attribute.name] = error.result
        print(f"read {read}\nrefused {refused}")
        assert read["USER_DEFINED_RECORDS"] == 1
        assert len(refused) < len(read) / 3

    def each_width_is_written():
        for attribute, value in ("device_buffer_size", 4 << 20), ("thread_id_type", 1):
            subscriber.set_attribute(attribute, value)
            assert subscriber.get_attribute(attribute) == value

    def latency_and_event_timestamps():
        subscriber.set_latency_timestamps()
        subscriber.set_event_device_timestamps()
        subscriber.enable(KERNEL, ["queued", "start", "end"])
        subscriber.enable("synchronization", ["start", "end"])
        subscriber.enable("cuda_event", ["device_timestamp"])
        gpu.launch()
        check(driver.cuEventRecord(check(driver.cuEventCreate(0)), gpu.stream))
        records = take(subscriber, gpu)
        (kernel,) = records[KERNEL]
        assert kernel["start"] - 10**10 < kernel["queued"] <= kernel["end"]
        (event,) = records[ActivityKind.CUDA_EVENT]
        assert abs(event["device_timestamp"] - kernel["end"]) < 10**10

    def hardware_tracing_is_refused_once_there_is_a_context():
        with pytest.raises(cm.CuptiError, match="ENABLE_HES"):
            subscriber.set_hardware_tracing()

    check_all(
        each_is_read_or_refused_by_name,
        each_width_is_written,
        latency_and_event_timestamps,
        hardware_tracing_is_refused_once_there_is_a_context,
    )


def test_a_custom_clock():
    steady_clock_now = ctypes.CDLL("libstdc++.so.6")._ZNSt6chrono3_V212steady_clock3nowEv
    with collecting() as subscriber:
        subscriber.set_timestamp_callback(steady_clock_now)
        subscriber.enable(KERNEL, ["start", "end"])
        gpu = Gpu()
        before = time.monotonic_ns()
        gpu.launch()
        (kernel,) = take(subscriber, gpu)[KERNEL]
        assert before - 10**6 < kernel["start"] < time.monotonic_ns() + 10**6
        assert before < subscriber.timestamp() <= time.monotonic_ns()


def test_call_filters_and_external_ids():
    if cupti.version() < 130400:
        pytest.skip("v2 records can be filtered by call from CUPTI 13.4 on")
    gpu = Gpu()
    subscriber = collecting()
    subscriber.set_attribute("thread_id_type", cupti.ThreadIdType.SYSTEM)
    subscriber.enable("driver", ["cbid", "correlation_id", "thread_id"])

    def recorded_calls():
        check(driver.cuCtxGetCurrent())
        gpu.launch()
        records = take(subscriber, gpu)[ActivityKind.DRIVER]
        assert set(values(records, "thread_id")) == {threading.get_native_id()}
        return {call_names(ActivityKind.DRIVER)[number] for number in values(records, "cbid")}

    def filters():
        usual = {"cuCtxSetCurrent", "cuCtxSynchronize"}
        assert recorded_calls() == {*usual, "cuLaunchKernel"}
        subscriber.record_call("driver", "cuLaunchKernel", False)
        subscriber.record_call("driver", "cuCtxGetCurrent")
        assert recorded_calls() == {*usual, "cuCtxGetCurrent"}
        subscriber.record_call("driver", "cuLaunchKernel")
        assert recorded_calls() == {*usual, "cuCtxGetCurrent", "cuLaunchKernel"}

    def runtime_filters():
        from cuda.bindings import runtime

        subscriber.enable("runtime", ["cbid"])
        subscriber.record_call("runtime", "cudaMemGetInfo", False)
        for call in runtime.cudaGetDevice, runtime.cudaMemGetInfo, runtime.cudaDeviceSynchronize:
            check(call())
        numbers = values(take(subscriber, gpu)[ActivityKind.RUNTIME], "cbid")
        assert [call_names(ActivityKind.RUNTIME)[n] for n in numbers] == ["cudaDeviceSynchronize"]

    def external_ids():
        subscriber.enable(KERNEL, ["correlation_id"])
        subscriber.enable("external_correlation")
        subscriber.push_external_id(1 << 40)
        gpu.launch()
        subscriber.push_external_id(7)
        gpu.launch()
        assert [subscriber.pop_external_id(), subscriber.pop_external_id()] == [7, 1 << 40]
        gpu.launch()
        records = take(subscriber, gpu)
        tags = records[ActivityKind.EXTERNAL_CORRELATION]
        ids = {tag["correlation_id"]: tag["external_id"] for tag in tags}
        assert [ids.get(k["correlation_id"]) for k in records[KERNEL]] == [1 << 40, 7, None]
        with pytest.raises(cm.CuptiError, match="QUEUE_EMPTY"):
            subscriber.pop_external_id()

    check_all(filters, external_ids, runtime_filters)


def test_own_buffer_callbacks_and_the_count_of_dropped_records():
    gpu = Gpu()
    size_t, pointer = ctypes.c_size_t, ctypes.c_void_p
    offers, delivered = [], []
    memory = (ctypes.c_uint64 * (1 << 17))()

    @ctypes.CFUNCTYPE(None, *3 * [ctypes.POINTER(size_t)], pointer)
    def request(buffer, size, max_records, info):
        buffer[0], size[0] = offers.pop() if offers else (0, 0)
        max_records[0] = 0

    @ctypes.CFUNCTYPE(None, pointer, size_t, size_t, pointer)
    def complete(buffer, size, valid, info):
        delivered.append((buffer, valid > 0))

    with Subscriber() as subscriber:
        subscriber.set_user_defined_records()
        subscriber.set_buffer_callbacks(request, complete)
        subscriber.enable(KERNEL, ["start", "end"])
        gpu.launch(count=25)
        offers.append((ctypes.addressof(memory), ctypes.sizeof(memory)))
        gpu.launch(count=3)
        gpu.sync()
        cupti.flush(forced=True)

        assert [subscriber.dropped_records(), subscriber.dropped_records()] == [25, 0]
        assert delivered == [(ctypes.addressof(memory), True)]


def test_shared_subscribers_each_get_their_own_fields():
    gpu = Gpu()
    with collecting("one", shared=True) as one, collecting("two", shared=True) as two:
        one.enable(KERNEL, ["grid_x"])
        two.enable(KERNEL, ["block_x"])
        gpu.launch(count=2, grid=3, block=4)
        assert take(one, gpu) == {KERNEL: 2 * [{"kind": KERNEL, "grid_x": 3}]}
        assert take(two, gpu) == {KERNEL: 2 * [{"kind": KERNEL, "block_x": 4}]}


def test_a_tool_that_came_first_is_named_and_keeps_its_records():
    gpu = Gpu()
    with collecting("the first tool") as first:
        first.enable(KERNEL, ["grid_x"])
        with pytest.raises(cm.CuptiError, match="the first tool"):
            Subscriber("the second tool")
        gpu.launch(grid=1)
        try:
            monitor = cm.Monitor().start()
        except cm.Error as error:
            assert "the first tool" in str(error)
            gpu.launch(grid=2)
        else:
            gpu.launch(grid=2)
            assert_recorded(monitor.stop(), {"tiny": 1})
        gpu.launch(grid=3)
        assert values(take(first, gpu)[KERNEL], "grid_x") == [1, 2, 3]


def test_finalize_on_an_idle_device():
    gpu = Gpu()
    for grid in 1, 2:
        with collecting() as subscriber:
            subscriber.enable(KERNEL, ["grid_x"])
            gpu.launch(grid=grid)
            assert values(take(subscriber, gpu)[KERNEL], "grid_x") == [grid]
            cupti.finalize()
        gpu.launch()
    assert gpu.count() == 4
