from typing import final

from cuda_monitor._native.buffers.queue import BufferQueue

NVTX_START_CALLBACKS: tuple[int, ...]

@final
class SubscriberCallback:
    def __init__(self, queue: BufferQueue) -> None: ...
    @property
    def addresses(self) -> tuple[int, int]: ...
    def log_calls(self, on: bool) -> None: ...
