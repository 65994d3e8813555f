"""With several GPUs in a process, a finding saves what the program's step would gain."""

from dataclasses import replace

import pytest

from tests.analysis.jobs import FLOAT32, H100, Job
from tests.synthetic import MS, US


def never_waits(job):
    pass


def waits_for_the_slow_gpu_first(job):
    job.sync(stream=7)
    job.sync(stream=8)
    job.now += MS


def waits_for_the_slow_gpu_last(job):
    job.sync(stream=8)
    job.sync(stream=7)
    job.now += MS


def waits_once_for_both(job):
    job.wait_event(7, on=8)
    job.sync(stream=7)
    job.now += MS


def program(ending, other, steps, is_fixed=False):
    """GPU 1 has 4 ms of matmuls a step, which the fix makes 6 times as fast."""
    job = Job(devices=(H100, replace(H100, id=1)))
    job.queue_length = 300
    for _ in range(steps):
        with job.scope("step"):
            for _ in range(10):
                job.kernel(400 * US // (6 if is_fixed else 1), FLOAT32, device_id=1)
                job.kernel(other // 10, "other", stream=8)
            ending(job)
    return job.finish()


ENDINGS = [
    never_waits,
    waits_for_the_slow_gpu_first,
    waits_for_the_slow_gpu_last,
    waits_once_for_both,
]


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("other", [300 * US, 3 * MS])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_other_gpu_limits_a_saving(monkeypatch, ending, other, is_sampled):
    if is_sampled:
        monkeypatch.setattr("cuda_monitor.analysis.critical_path.sampling.BLOCK_ROWS", 400)
        monkeypatch.setattr("cuda_monitor.analysis.critical_path.sampling._MOST_ROWS", 4000)
    slow, fixed = (program(ending, other, 600, is_fixed) for is_fixed in (False, True))
    gain = 1 - fixed.steps().duration_ns.mean() / slow.steps().duration_ns.mean()
    (finding,) = (each for each in slow.advice() if each.rule == "float32_matmul")
    assert finding.span_fraction == pytest.approx(gain, abs=0.02)
    assert (finding.device_id, "a sample" in finding.evidence) == (1, is_sampled)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_fault_on_a_gpu_that_nothing_waits_for_is_no_finding(ending):
    assert "float32_matmul" not in program(ending, 5 * MS, 30).advice().rule


def test_a_sync_in_the_middle_of_a_step_is_not_taken_to_wait_for_the_other_gpu():
    def ending(job):
        job.sync(stream=7)
        job.now += MS
        job.kernel(10 * US, "last", device_id=1)
        job.sync("cudaDeviceSynchronize")

    slow, fixed = (program(ending, 3 * MS, 30, is_fixed) for is_fixed in (False, True))
    gain = slow.steps().duration_ns.mean() - fixed.steps().duration_ns.mean()
    (finding,) = (each for each in slow.advice() if each.rule == "float32_matmul")
    assert finding.per_step_ns == pytest.approx(gain, rel=0.05)
