"""Records one process of a job that `cuda-monitor run` started. Nothing here may raise."""

from __future__ import annotations

import atexit
import importlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import cuda_monitor
from cuda_monitor._errors import Error
from cuda_monitor.cli.agent import roster, termination
from cuda_monitor.cli.agent.bootstrap._cuda_monitor_triggers import driver, injection
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.cli.terminal import describe, say
from cuda_monitor.cupti import library
from cuda_monitor.recording.interrupts import has_green_threads
from cuda_monitor.recording.monitor import Monitor
from cuda_monitor.recording.recording import EXIT_TIMEOUT, Recording
from cuda_monitor.recording.session import inherited, other_profilers, session

if TYPE_CHECKING:
    from cuda_monitor.cli.agent.saver import BatchSaver
    from cuda_monitor.live import Watch
    from cuda_monitor.trace import Trace

_INTERVAL = 0.75
"""With the time that saving takes, a process that is killed loses less than a second."""
_PORTS_TO_TRY = 64
_CONTEXT_CHECK_PERIOD = 0.25
_SIGNAL_TIMEOUT = 2.0
"""How long a process that a signal is ending waits for the GPU to finish its work."""
EARLY_CONTEXT = (
    "A CUDA context was made before recording began, so its first work may be missing. Add --eager."
)

_recorders: dict[int, _ProcessRecorder] = {}
"""By process id, because a forked child inherits its parent's recorder and must not use it."""
_exit = os._exit


def start(settings: str, *, is_early: bool = False, may_be_outrun: bool = False) -> None:
    """Begin recording this process, or wait until another thread has.

    `is_early` says that it has only asked for the devices so far, as a job's launcher may.
    `may_be_outrun` says that nothing has kept its threads from using the GPU meanwhile.
    """
    recorder = _recorders.setdefault(os.getpid(), _ProcessRecorder(Settings.parse(settings)))
    if is_early:
        recorder.start_early(may_be_outrun=may_be_outrun)
    else:
        recorder.is_triggered.set()
        recorder.start()


def prepare(settings: str) -> None:
    """Do the slow part of a start, while the injected library can still stand in for it.

    Call while the program waits. A child forked in mid-import would inherit a held lock.
    """
    if Settings.parse(settings).saves:
        with suppress(Exception):  # The start will meet the same problem, and report it.
            importlib.import_module("cuda_monitor.cli.agent.journal")


def is_cupti_unused() -> bool:
    """Whether the library may take CUPTI. It shares the copy that is loaded here."""
    with suppress(Error):  # The start will meet the same problem, and report it.
        library.load()
        return not session.current().attached and other_profilers.is_cupti_free()
    return False


def finish() -> None:
    """Save what is left, and close the trace."""
    if recorder := _recorders.get(os.getpid()):
        recorder.finish()


def _finish_and_exit(status: int) -> NoReturn:
    try:
        finish()
    finally:
        _exit(status)


def _save(saver: BatchSaver, batch: Trace) -> None:
    saver.write(batch)
    injection.guard_exit(termination.EXIT_HOOK)


def _recording_of(monitor: Monitor | Watch) -> Recording:
    return (monitor if isinstance(monitor, Monitor) else monitor._monitor)._started()


def _in_background(task: Callable[[], object]) -> None:
    threading.Thread(target=task, name="cuda-monitor-run", daemon=True).start()


class _ProcessRecorder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock: Any = threading.RLock()
        self._started = self._awaits_use = self._was_outrun = False
        self._seconds_used = 0.0
        """Of `--duration`, by the injected library."""
        self.is_triggered = threading.Event()
        self._over = threading.Event()
        self._monitor: Monitor | Watch | None = None
        self._flight_recorder: Watch | None = None
        self._dumped_for: set[signal.Signals] = set()
        self._saver: BatchSaver | None = None
        self._port_claim: socket.socket | None = None
        # A forked child of a recording process tries to record before it is known to use CUDA.
        # Most never do, so a failure is held back, and reported at exit only if it mattered.
        self._speculative = bool(_recorders)
        self._held_back: tuple[str, Exception] | None = None

    def start_early(self, *, may_be_outrun: bool) -> None:
        if not self._settings.watch:
            self.start(may_be_outrun=may_be_outrun)
            return
        # A launcher must not take a worker's port, or write dumps.
        with self._lock, self._reporting("is not recorded"):
            if not (self._started or self._awaits_use):
                self._awaits_use = True
                atexit.register(self._report_missed_work)
                _in_background(self._start_when_in_use)

    def start(self, *, late: bool = False, may_be_outrun: bool = False) -> None:
        with self._lock, self._reporting("is not recorded"):
            if self._started:
                return
            self._started = True
            may_be_outrun &= not injection.has_stood_in()
            # A forked child of multiprocessing ends by `os._exit`, which skips exit handlers.
            os._exit = _finish_and_exit
            atexit.register(finish)
            if self._settings.armed:
                cuda_monitor.arm()
                if not self._settings.watch:
                    return
            delay = self._settings.not_before - time.time()
            if self._settings.duration and injection.has_stood_in() and driver.has_context():
                self._seconds_used = injection.traced_seconds()
            if delay <= 0:
                with inherited.taking_over(session.current().lock):
                    self._begin(late=late)
                if may_be_outrun and self._saver is not None and driver.has_context():
                    self._was_outrun = True
                    self._saver.note(EARLY_CONTEXT)
            else:
                cuda_monitor.listen()
            if delay > 0 or self._settings.duration:
                _in_background(partial(self._keep_time, delay))

    def finish(self) -> None:
        with self._lock:
            self._over.set()
            problem, self._held_back = self._held_back, None
            if problem and driver.has_context():
                self._report(*problem)
            monitor, self._monitor = self._monitor, None
            if monitor is None:
                return
            try:
                with self._reporting("was not recorded to its end"):
                    monitor.stop(timeout=_SIGNAL_TIMEOUT if termination.fatal() else EXIT_TIMEOUT)
                if self._saver is not None:
                    with self._reporting("could not close its trace"):
                        self._saver.close()
                    if self._was_outrun and not self._saver.has_written:
                        self._report("saved no trace", Error(EARLY_CONTEXT))
                self._dump_for_signals()
            finally:
                termination.release()

    def _on_signal(self) -> None:
        if termination.is_ending():
            self.finish()
            return
        with self._lock:
            self._dump_for_signals()  # The program has a handler, which decides whether it ends.
            if termination.wants_save():
                with self._reporting("may lack its last records"):
                    self._save_so_far()
                termination.end_save()

    def _save_so_far(self) -> None:
        """Leave a whole trace, but go on recording: the `exec` that is coming may fail."""
        if self._monitor is None or (saver := self._saver) is None:
            return
        with _recording_of(self._monitor).delivered(EXIT_TIMEOUT):
            saver.mark(finished=True)
            termination.wait_for_failed_exec()
            saver.mark(finished=False)

    def _dump_for_signals(self) -> None:
        """Dump once for each signal, which often comes twice: from a scheduler and a launcher."""
        for received in termination.take_requests_to_end():
            if self._flight_recorder is None or received in self._dumped_for:
                continue
            self._dumped_for.add(received)
            with self._reporting("could not dump its flight recorder"):
                dump = self._flight_recorder.dump()
                (dump / "report.txt").write_text(f"The process received {received.name}.\n")
                say(f"process {os.getpid()} received {received.name}. Its last records: {dump}")

    def _keep_time(self, delay: float) -> None:
        if delay > 0 and not self._over.wait(delay):
            with self._lock, self._reporting("is not recorded"):
                self._begin(late=True)
                cuda_monitor.listen(self._settings.armed)
        duration = self._settings.duration
        if duration and self._wait_for_use() and not self._over.wait(duration - self._seconds_used):
            self.finish()

    def _start_when_in_use(self) -> None:
        if self._wait_for_use() and not self.is_triggered.is_set():
            self.start(late=True)

    def _report_missed_work(self) -> None:
        with self._lock:
            was_started, self._started = self._started, True
        if not was_started and _recorders.get(os.getpid()) is self and driver.has_context():
            self._report("is not recorded", Error("it ended too soon. Add --eager."))

    def _wait_for_use(self) -> bool:
        """Wait for a trigger, or for any other code to make a context. False if neither comes."""
        while not self.is_triggered.wait(_CONTEXT_CHECK_PERIOD) and not self._over.is_set():
            if driver.has_context():
                break
        return not self._over.is_set()

    def _begin(self, *, late: bool) -> None:
        if self._over.is_set():
            return
        if has_green_threads():
            raise Error("gevent or eventlet replaced its threads first. Patch before using CUDA.")
        settings = self._settings
        options: dict[str, Any] = dict(settings.watch)
        # Even with no time left, CUPTI is taken over, so that the program can have it afterwards.
        if settings.folder is not None and self._seconds_used < (settings.duration or math.inf):
            from cuda_monitor.cli.agent.saver import BatchSaver

            on_failure = partial(self._report, "goes on without saving its trace")
            self._saver = BatchSaver(
                settings.folder, late=late, on_failure=on_failure, bounded=settings.profiler_range
            )
            options["on_batch"] = partial(_save, self._saver)
        if options.get("metrics_port"):
            options["metrics_port"] = self._claim_port(options["metrics_port"])
        if settings.watch:
            self._monitor = watch = cuda_monitor.Watch(settings.kinds, **options).start()
            if "dump_dir" in options:
                self._flight_recorder = watch
            if watch.metrics_url:
                say(f"process {os.getpid()} serves metrics at {watch.metrics_url}")
        else:
            self._monitor = Monitor(settings.kinds, interval=_INTERVAL, **options).start()
        recording = _recording_of(self._monitor)
        if self._saver is not None and recording.member.has_recorded:
            from cuda_monitor.cli.agent.journal import Journal

            self._saver.journal = Journal(settings, recording)
        # Exit handlers run last to first, so registering again puts ours before the monitor's.
        atexit.register(finish)
        roster.join(settings.roster)
        termination.guard(self._on_signal, lambda: not self._lock._is_owned())
        injection.guard_exit(termination.EXIT_HOOK)

    def _claim_port(self, base: int) -> int:
        """The first port from `base + LOCAL_RANK` that no other recorded process has taken."""
        rank = os.environ.get("LOCAL_RANK", "")
        first = base + (int(rank) if rank.isdecimal() else 0)
        self._port_claim = socket.socket(socket.AF_UNIX)
        for port in range(first, first + _PORTS_TO_TRY):
            try:
                # An abstract address is a host-wide lock that ends with its process.
                self._port_claim.bind(f"\0cuda-monitor-port-{port}")
            except OSError:
                continue
            return port
        return first

    @contextmanager
    def _reporting(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._speculative and not self._over.is_set():
                self._held_back = consequence, error
            else:
                self._report(consequence, error)

    def _report(self, consequence: str, error: Exception) -> None:
        if str(error) != self._settings.known_problem:
            say(f"process {os.getpid()} {consequence}: {describe(error)}")
            roster.note_problem(self._settings.roster, describe(error))
