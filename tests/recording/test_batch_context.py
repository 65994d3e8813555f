"""What a batch knows of the run that it is part of."""

import _thread
import threading
from pathlib import Path

import pytest

import cuda_monitor as cm
from tests.recording.support import in_threads, launch_scopes
from tests.standin.isolation import isolated


@isolated()
def test_a_batch_in_mid_backward_pass_knows_who_called_it(gpu, tmp_path):
    batches, done = [], threading.Event()

    def worker():
        Path("/proc/thread-self/comm").write_text("pt_autograd_0")
        try:
            for _ in range(2):
                gpu.launch("backward", count=10)
                batches.append(monitor.drain())
        finally:
            done.set()

    def train():
        with cm.scope("train"):
            gpu.launch("forward", count=10)
            batches.extend([monitor.drain(), monitor.drain()])
            _thread.start_new_thread(worker, ())
            done.wait()

    with cm.Monitor(output=tmp_path / "run") as monitor, cm.scope("load"):
        in_threads(train)
    assert [launch_scopes(batch) for batch in batches[2:]] == 2 * [{"backward": "train"}]
    assert launch_scopes(cm.load(tmp_path / "run")) == {"forward": "train", "backward": "train"}


@isolated()
def test_only_a_whole_run_refuses_a_stream_that_it_lacks(gpu):
    with cm.Monitor() as whole, cm.Monitor() as drained:
        gpu.launch()
        batch = drained.drain()
        gpu.launch()
    assert len(batch.select(stream=8).kernels) == len(drained.trace.select(stream=8).kernels) == 0
    with pytest.raises(cm.Error, match="Unknown stream 8"):
        whole.trace.select(stream=8)
