"""Each rule fires alone on its fault, and nothing fires once that is fixed."""

from dataclasses import replace

import pytest

import cuda_monitor as cm
from tests.synthetic import MAIN, US, Builder


class Job:
    """A host and one stream. Each call takes host time, and work starts when both are ready."""

    def __init__(self):
        self.builder, self.now, self.free = Builder(), 0, 0

    def call(self, name, time):
        self.now += time
        return self.builder.call(name, self.now - time, self.now)

    def _queue(self, time):
        start = max(self.now + 3 * US, self.free + US)
        self.free = start + time
        return start, self.free

    def kernel(self, time, name="k", **columns):
        self.now += 6 * US
        launch = self.call("cudaLaunchKernel", 4 * US)
        self.builder.kernel(name, *self._queue(time), correlation_id=launch, **columns)

    def copy(self, time, call="cudaMemcpyAsync", blocks=False, **columns):
        start, end = self._queue(time)
        launch = self.call(call, end - self.now + US if blocks else 2 * US)
        self.builder.memcpy(start, end, correlation_id=launch, **columns)

    def sync(self, call="cudaStreamSynchronize"):
        self.call(call, max(self.free - self.now, 0) + 2 * US)

    def item(self):
        self.copy(2 * US, blocks=True, bytes=4, copy_kind="dtoh", dst_kind="pageable")
        self.sync()

    def finish(self):
        self.sync("cudaDeviceSynchronize")
        self.builder.scope("train", 0, self.now)
        return self.builder.trace()


def launches(job, fault):
    job.kernel((2 if fault else 100) * US)


def data_loading(job, fault):
    job.now += (5000 if fault else 500) * US
    job.kernel(1000 * US)


def pageable(job, fault):
    job.copy(300 * US, blocks=fault, src_kind="pageable" if fault else "pinned")
    job.kernel(300 * US)


def blocking_copy(job, fault):
    job.copy(300 * US, "cudaMemcpy" if fault else "cudaMemcpyAsync", blocks=fault)
    job.kernel(300 * US)


def pytorch_copy(job, fault):
    job.copy(300 * US)
    job.call("cudaGetLastError", US)
    if fault:
        job.sync()
    job.kernel(300 * US)


def item(job, fault):
    job.kernel(200 * US)
    if fault:
        job.item()
    job.now += 100 * US


def synchronize(job, fault):
    job.kernel(200 * US)
    if fault:
        job.sync("cuCtxSynchronize")
    job.now += 100 * US


def allocation(job, fault):
    job.call("cudaMalloc" if fault else "cudaMallocAsync", (300 if fault else 2) * US)
    job.kernel(100 * US)


def loading(job, fault):
    if fault and not job.now:
        kind = "lazy_function_loading"
        job.builder.add("overhead", start=0, end=5000 * US, thread_id=MAIN, overhead_kind=kind)
        job.call("cudaLaunchKernel", 5000 * US)
    job.kernel(100 * US)


def jit(job, fault):
    if fault and not job.now:
        job.call("cuModuleLoadData", 5000 * US)
    job.kernel(100 * US)


def grid(job, fault):
    job.kernel(100 * US, grid_x=2, grid_y=2 if fault else 200)


FAULTS = [
    (launches, "launch_bound", "scope 'train'"),
    (data_loading, "host_bound", "49 times"),
    (pageable, "pageable_copy", "50 copies of 52.4 MB"),
    (blocking_copy, "synchronous_copy", "blocked the host"),
    (pytorch_copy, "synchronous_copy", "blocked the host"),
    (item, "blocking_sync", "49 calls to cudaMemcpyAsync"),
    (synchronize, "blocking_sync", "49 calls to cuCtxSynchronize"),
    (allocation, "allocation_in_loop", "49 calls to cudaMalloc"),
    (loading, "lazy_loading", "5.00 ms"),
    (jit, "lazy_loading", "5.00 ms"),
    (grid, "small_grid", "k, with 4 blocks"),
]


def loop(step, fault=True):
    job = Job()
    for _ in range(50):
        step(job, fault)
    return job.finish()


@pytest.mark.parametrize(("step", "rule", "evidence"), FAULTS)
def test_a_rule_fires_on_its_fault_alone(step, rule, evidence):
    faulty = loop(step)
    (finding,) = faulty.advice()
    assert finding.rule == rule
    assert evidence in finding.evidence
    assert 0.05 <= finding.span_fraction <= 1
    assert finding.fix.split()[0] in str(faulty.advice())
    assert loop(step, fault=False).advice().tolist() == []


def test_findings_are_ranked_by_time_at_stake():
    job = Job()
    for _ in range(10):
        job.call("cudaMalloc", 2000 * US)
        job.kernel(1000 * US, grid_x=1)
    advice = job.finish().advice()
    assert advice.rule.tolist() == ["small_grid", "allocation_in_loop"]
    assert advice.at_stake_ns.tolist() == pytest.approx([9900 * US, 9000 * US], rel=0.01)


def test_a_sync_after_each_long_step_is_healthy():
    def step(job, _):
        job.copy(50 * US, src_kind="pageable", blocks=True)
        for _ in range(20):
            job.kernel(500 * US)
            job.kernel(3 * US, grid_x=1)
        job.item()

    assert loop(step).advice().tolist() == []


def test_small_grids_are_fine_in_collectives_and_side_by_side():
    b = Builder()
    b.kernel("ncclDevKernel_AllReduce", 0, 1000 * US, grid_x=8)
    for stream in range(8):
        b.kernel("k", 1000 * US, 2000 * US, grid_x=12, stream_id=stream)
    assert b.trace().advice().tolist() == []


def test_launch_gaps_are_seen_without_api_calls():
    tables = loop(launches)._tables
    trace = cm.Trace(replace(tables, arrays={"kernels": tables["kernels"]}))
    assert trace.advice().rule.tolist() == ["launch_bound"]


def test_gaps_between_queued_kernels_are_not_the_hosts_fault():
    b = Builder()
    for n in range(100):
        b.kernel("k", (1000 + 10 * n) * US, (1002 + 10 * n) * US, launch=n)
    assert b.trace().advice().tolist() == []
