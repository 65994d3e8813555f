"""Misuse the extensions on purpose, to show that a sanitizer would notice. Not a test.

python -m tests.native.faults address|undefined|thread
"""

import ctypes
import sys
import threading

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.buffers.queue import BufferQueue
from cuda_monitor._native.decode.decoder import BUFFER_SLACK
from cuda_monitor._native.host.callback import SubscriberCallback
from cuda_monitor.cupti import CallbackDomain
from cuda_monitor.recording import selection
from cuda_monitor.recording.batches.builder import SelectionDecoder
from tests.native.records import pack


def report_call(details):
    callback = SubscriberCallback(BufferQueue())
    callback.log_calls(True)
    function, queue = callback.addresses
    parameters = ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p
    ctypes.CFUNCTYPE(None, *parameters)(function)(queue, CallbackDomain.RUNTIME_API, 1, details)


def address():
    """The callback's details have been freed."""
    report_call(ctypes.addressof(ctypes.create_string_buffer(1024)))


def undefined():
    """The callback's details are misaligned."""
    details = ctypes.create_string_buffer(1024)
    report_call(ctypes.addressof(details) + 1)


def thread():
    """One thread rewinds, which takes no lock, while another decodes."""
    decoder = SelectionDecoder(selection.parse("gpu"), Budget(1 << 30)).native
    data, layout = pack("memset", [{"start": 1, "end": 2}])
    arguments = data * 500_000 + bytes(BUFFER_SLACK), layout
    for _ in range(20):
        decoding = threading.Thread(target=decoder.replay, args=arguments)
        decoding.start()
        while decoding.is_alive():
            decoder.rewind()


if __name__ == "__main__":
    {"address": address, "undefined": undefined, "thread": thread}[sys.argv[1]]()
