import re

import pytest

import cuda_monitor as cm
from cuda_monitor.tables import Device
from tests.analysis.strategies import holds_for, ranges_around, small, times, traces
from tests.synthetic import T0, Builder


def attributed(trace):
    return list(zip(trace.kernels.tolist(), trace.scopes(trace.kernels), strict=True))


def assert_selects(trace, keeps, **conditions):
    expected = [pair for pair, k in zip(attributed(trace), trace.kernels, strict=True) if keeps(k)]
    part = trace.select(**conditions)
    assert part.kernels.tolist() == [row for row, _ in expected]
    if any(path for _, path in expected):
        assert attributed(part) == expected


@holds_for(traces(), times, small)
def test_selected_kernels_keep_their_scopes(trace, time, number):
    assert_selects(trace, lambda k: k.start >= T0 + time, start=T0 + time)
    if number in trace.kernels.device_id:
        assert_selects(trace, lambda k: k.device_id == number, device=number)
    if number in trace.kernels.stream_id:
        conditions = {"stream": number, "name": "x"}
        assert_selects(
            trace, lambda k: (k.stream_id, trace.names(k)) == (number, "x"), **conditions
        )
    assert_selects(trace, lambda k: len(trace.names(k)) == 1, name=re.compile("^.$"))
    if "a" in trace.names(trace.ranges):
        assert_selects(trace, lambda k: "a" in map(trace.names, ranges_around(trace, k)), scope="a")


@holds_for(traces(), times)
def test_halves_concatenate_to_the_whole(trace, time):
    whole = cm.concat([trace.select(end=T0 + time), trace.select(start=T0 + time)])
    for kind in trace.kinds:
        assert whole[kind].tolist() == trace[kind].tolist()
    assert attributed(whole) == attributed(trace)


@pytest.fixture
def trace():
    b = Builder()
    b.scope("step", 0, 100)
    b.scope("forward", 0, 50)
    b.scope("layer", 10, 20)
    b.kernel("gemm", 200, 210, launch=15)
    b.call("cudaMalloc", 30, 40)
    b.memcpy(210, 220, launch=60)
    return b.trace()


def test_a_scope_keeps_what_happened_inside_it(trace):
    part = trace.select(scope="forward")
    assert part.names(part.ranges).tolist() == ["forward", "layer"]
    assert part.names(part.api_calls).tolist() == ["cudaLaunchKernel", "cudaMalloc"]
    assert len(part.memcpys) == 0
    assert part.select(start=T0 + 150).scopes(part.kernels).tolist() == ["step/forward/layer"]


def test_a_name_drops_other_work_with_its_launches(trace):
    part = trace.select(name="em")
    assert (len(part.kernels), len(part.memcpys)) == (1, 0)
    assert "cudaMemcpyAsync" not in part.names(part.api_calls)


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"scope": "forwards"}, "Did you mean 'forward'"),
        ({"start": 1.5}, "must be an integer"),
        ({"end": 1000}, "since the Unix epoch"),
        ({"start": T0 + 2, "end": T0 + 1}, "before start"),
        ({"stream": 0}, r"Unknown stream 0\. Choose from: 7\.$"),
        ({"device": 1}, r"Unknown device 1\. Choose from: 0\.$"),
        ({"name": 3}, "text or a compiled pattern"),
    ],
)
def test_mistakes_are_named(trace, conditions, message):
    with pytest.raises(cm.Error, match=message):
        trace.select(**conditions)


def test_a_selection_knows_the_streams_of_the_whole():
    b = Builder()
    for stream in range(100):
        b.kernel("k", stream, stream + 1, stream_id=stream)
    early = b.trace().select(end=T0 + 1)
    assert len(early.select(stream=99).kernels) == 0
    with pytest.raises(cm.Error, match=r"Unknown stream 100\. Choose from: 0, 1, .* and 60 more"):
        early.select(stream=100)


def test_a_device_or_stream_that_may_be_merely_quiet_is_no_mistake(tmp_path):
    b = Builder(devices=(Device(0), Device(1)))
    b.scope("step", 0, 10)
    without_work = b.trace()
    b.kernel("k", 0, 1, stream_id=7)
    b.kernel("k", 5, 6, stream_id=8)
    b.trace().save(tmp_path / "trace")
    batch = cm.Trace(b.tables(), is_part=True)

    assert len(b.trace().select(device=1).kernels) == 0
    for part in (without_work, batch, cm.load(tmp_path / "trace", end=T0 + 3)):
        assert len(part.select(stream=9).kernels) == 0
        with pytest.raises(cm.Error, match=r"Unknown device 2\. Choose from: 0, 1\."):
            part.select(device=2)
