"""Capture raw buffers of the demo's work on a GPU: `python -m tests.captures.record OUT [PRESET]`.

The files in this folder were made with "full", one for each libcupti, and the demo's own capture
with "default".
"""

import sys
from contextlib import suppress
from pathlib import Path

from cuda_monitor import CuptiError, cupti
from cuda_monitor._native.buffers.queue import BufferQueue
from cuda_monitor.cli.demo_workload import Workload
from cuda_monitor.cupti import _classic
from cuda_monitor.recording import process, selection
from cuda_monitor.recording.replay import Capture
from cuda_monitor.recording.session.backend import DUMPED
from cuda_monitor.recording.session.classic import classic_layout


def record(preset):
    library = cupti.library.load()
    workload = Workload()
    chosen = selection.parse(preset)
    queue = BufferQueue(64 << 20)
    layout = None
    if library.has_v2_records:
        subscriber = cupti.Subscriber()
        subscriber.set_user_defined_records()
        subscriber.set_attribute("thread_id_type", cupti.ThreadIdType.SYSTEM)
        subscriber.set_buffer_callbacks(*queue.callbacks["v2"])
    else:
        layout = classic_layout(_classic.record_size)
        _classic.register_callbacks(*queue.callbacks["classic"])
    for kind in sorted(chosen.kinds):
        with suppress(CuptiError):  # Not every GPU has every kind.
            if layout is None:
                subscriber.enable(kind, chosen.fields[kind], dump=kind in DUMPED)
            else:
                _classic.enable(kind, dump=kind in DUMPED)
    workload.run()
    cupti.flush(forced=True)
    buffers = [(data, layout or words) for data, words in queue.take_raw()]
    records = "v2" if layout is None else "classic"
    return Capture.of(records, library.version, process.devices()[0].name, buffers)


if __name__ == "__main__":
    record(sys.argv[2] if len(sys.argv) > 2 else "full").write(Path(sys.argv[1]))
