import pytest

from cuda_monitor.live.flight.slow import SlowScopes
from tests.live.fakes import steps
from tests.synthetic import MS


def found(*batches):
    detector = SlowScopes(5, 10)
    return [slow for batch in batches if (slow := detector.check(batch))]


@pytest.mark.parametrize("batches", [1, 10])
def test_one_slow_step_in_a_thousand(batches):
    durations = [MS] * 1000
    durations[640] = 80 * MS
    size = 1000 // batches
    (slow,) = found(*(steps(durations[i : i + size]) for i in range(0, 1000, size)))
    assert (slow.name, slow.duration_ns) == ("step", 80 * MS)
    assert slow.usual_ns == pytest.approx(MS, rel=0.02)


def test_slow_gpu_work_of_a_step_that_never_waits():
    (slow,) = found(steps([MS] * 100, gpu=[MS // 2] * 99 + [90 * MS]))
    assert "90.0 ms on the GPU" in str(slow)


@pytest.mark.parametrize(
    "durations",
    [
        pytest.param([900 * MS] + [MS] * 99, id="warm-up"),
        pytest.param([10_000] * 99 + [5 * MS], id="jitter of a tiny scope"),
        pytest.param(([MS] * 4 + [50 * MS]) * 20, id="often slow"),
        pytest.param([20 * MS] * 99 + [90 * MS], id="under the factor"),
    ],
)
def test_what_is_not_slow(durations):
    assert found(steps(durations)) == []


def test_scopes_beyond_the_cap_are_not_compared_with_one_another():
    detector = SlowScopes(5, 1)
    detector.check(steps([1000 * MS], name="heavy"))
    assert detector.check(steps([MS] * 100, name="short")) is None
    assert detector.check(steps([100 * MS], name="long")) is None


def test_a_lasting_change_becomes_the_usual():
    detector = SlowScopes(5, 10)
    fast, slower = steps([MS] * 2000), steps([30 * MS] * 200)
    for _ in range(20):
        detector.check(fast)
    verdicts = [detector.check(slower) is not None for _ in range(4)]
    assert verdicts[0]
    assert not verdicts[-1]
