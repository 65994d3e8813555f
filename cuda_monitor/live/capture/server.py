"""The threads that answer `cuda-monitor capture`. Nothing here may raise into the program.

The process greets, the caller asks, and the process sends batches until the caller closes its half
of the connection. The caller does all the timing, analysing and saving.
"""

from __future__ import annotations

import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from cuda_monitor._errors import Error
from cuda_monitor._support import held_warnings, warn
from cuda_monitor.live.capture import channel
from cuda_monitor.live.capture.channel import CaptureChannel
from cuda_monitor.live.hooks import calling_at_exit
from cuda_monitor.recording.interrupts import has_green_threads, new_lock
from cuda_monitor.recording.monitor import Monitor
from cuda_monitor.recording.recording import EXIT_TIMEOUT
from cuda_monitor.tables import Tables

_INTERVAL_MS = 250
_MAX_MEMORY = 256 << 20
_PATIENCE = 10
"""For how many seconds tracing goes on for a caller that has stopped reading."""

FlightRecords = Callable[[], Tables]
_log = logging.getLogger(__name__)


class _CaptureServer:
    """One thread sleeps until a caller comes, and each caller gets a thread of its own."""

    def __init__(self) -> None:
        self.offers: list[FlightRecords | None] = []
        self._listener, address = channel.open_listener()
        self._files = {each: os.fstat(each) for each in (self._listener.fileno(), address)}
        self._callers: dict[socket.socket, threading.Thread] = {}
        self._turn = threading.Lock()
        self._is_closed = False
        self._at_exit = ExitStack()
        self._at_exit.enter_context(calling_at_exit(self.close))
        self._thread = threading.Thread(target=self._accept, name="cuda-monitor-armed", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Take no more callers, and give a running capture the time to send its last rows."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._is_still_ours(self._listener.fileno()):
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._thread.join(1)
        deadline = time.monotonic() + EXIT_TIMEOUT + 1
        for connection, thread in self._callers.copy().items():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
            thread.join(max(deadline - time.monotonic(), 0))
        self.close_descriptors()
        self._at_exit.close()

    def close_descriptors(self) -> None:
        """In a forked child, this leaves the parent's connections as they are."""
        self._is_closed = True
        with suppress(OSError):
            self._listener.detach()
            for connection in self._callers.copy():
                connection.close()
        for descriptor in filter(self._is_still_ours, self._files):
            os.close(descriptor)
        self._files = {}

    def _is_still_ours(self, descriptor: int) -> bool:
        """A program that becomes a daemon closes all descriptors, and reuses their numbers."""
        try:
            return os.path.samestat(os.fstat(descriptor), self._files[descriptor])
        except (KeyError, OSError):
            return False

    def _accept(self) -> None:
        while not self._is_closed and self._is_still_ours(self._listener.fileno()):
            try:
                connection, _ = self._listener.accept()
                thread = threading.Thread(
                    target=self._answer, args=[connection], name="cuda-monitor-capture", daemon=True
                )
                self._callers[connection] = thread
                try:
                    thread.start()
                    if has_green_threads():  # It would not run during the next `accept`.
                        thread.join()
                except RuntimeError:
                    del self._callers[connection]
                    connection.close()
            except OSError:
                if not self._is_closed:  # The process may be out of descriptors for now.
                    time.sleep(1)

    def _answer(self, connection: socket.socket) -> None:
        held_warnings.messages = []  # They are for the caller, and not for the program's stderr.
        try:
            caller = CaptureChannel(connection, _PATIENCE)
            try:
                self._serve(caller)
            except (Error, KeyError, TypeError, ValueError) as error:
                caller.send(error=str(error) if isinstance(error, Error) else repr(error))
        except Exception:
            _log.debug("A capture ended early.", exc_info=True)
        finally:
            connection.close()
            del self._callers[connection]

    def _serve(self, caller: CaptureChannel) -> None:
        if caller.peer_user() != os.geteuid():
            raise Error("It belongs to another user.")
        flight_records = next(filter(None, self.offers[::-1]), None)
        caller.send(protocol=channel.PROTOCOL, has_flight_recorder=flight_records is not None)
        # A caller that gave up waiting for the greeting has asked for nothing.
        request = caller.receive(channel.MAX_REQUEST_BYTES)
        if flight_records is not None and request["fetch"]:
            caller.send(flight_records(), is_last=True)
            return
        if not self._turn.acquire(timeout=channel.TURN_WAIT):
            raise Error(channel.BUSY)
        try:
            rest = _record(caller, request["kinds"])
        finally:
            self._turn.release()
        caller.send(rest, is_last=True, was_cut=self._is_closed, warnings=held_warnings.messages)


def _record(caller: CaptureChannel, kinds: list[str]) -> Tables:
    """Send a batch at once, and more for as long as they are wanted. The last one is returned."""
    hang_up = select.poll()
    hang_up.register(caller.socket, select.POLLIN)
    monitor = Monitor(kinds, max_memory=_MAX_MEMORY).start()
    try:
        caller.send(monitor.drain()._tables)
        while not hang_up.poll(_INTERVAL_MS) and monitor.active:
            caller.send(monitor.drain()._tables)
    finally:
        rest = monitor.stop(EXIT_TIMEOUT)
    return rest._tables


_lock = new_lock()
_server: _CaptureServer | None = None


@contextmanager
def answering(flight_records: FlightRecords | None = None) -> Iterator[None]:
    """Answer callers during the block. `flight_records` gives what a flight recorder holds."""
    global _server
    with _lock:
        server = _server = _server or _CaptureServer()
        server.offers.append(flight_records)
    try:
        yield
    finally:
        with _lock:
            server.offers.remove(flight_records)
            if not server.offers and server is _server:
                _server = None
                server.close()


def answer_if_possible(cleanup: ExitStack, flight_records: FlightRecords | None) -> None:
    """Answer callers until the cleanup, for one who has other work to go on with."""
    try:
        cleanup.enter_context(answering(flight_records))
    except (OSError, RuntimeError) as error:
        warn(f"`cuda-monitor capture` cannot reach this process: {error}")


def _after_fork() -> None:
    global _lock, _server
    if _server is not None:
        _server.close_descriptors()
    _lock, _server = new_lock(), None


os.register_at_fork(after_in_child=_after_fork)
