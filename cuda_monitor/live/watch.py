"""`Watch`: a monitor to leave on."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cuda_monitor import _checks
from cuda_monitor._errors import UsageError
from cuda_monitor.display.table import Table
from cuda_monitor.live.failures import FailureReporter
from cuda_monitor.live.flight.dumps import DumpFolder
from cuda_monitor.live.flight.recorder import FlightRecorder
from cuda_monitor.live.flight.ring import BatchRing
from cuda_monitor.live.flight.slow import SlowScopes
from cuda_monitor.live.hooks import calling_at_exit
from cuda_monitor.live.metrics.endpoint import WatchStatus, publish
from cuda_monitor.live.sampling import sampling
from cuda_monitor.live.stats.statistics import Statistics
from cuda_monitor.live.watchdog import Watchdog
from cuda_monitor.tables import Tables
from cuda_monitor.tables.memo import remembering
from cuda_monitor.trace import Trace

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from cuda_monitor.recording.selection import Kinds

_EXIT_TIMEOUT = 5.0
"""How long a program that is ending, or has an exception on its way, waits for the GPU."""


class Watch:
    """A monitor that runs in constant memory for as long as the job does.

    It keeps rolling statistics, and can serve them as metrics, keep a flight recorder and report
    hangs. Start and stop it like a `Monitor`. If `PROMETHEUS_MULTIPROC_DIR` is set, the metrics
    also go to that folder.

    Args:
        kinds: What to record, as for `Monitor`.
        sample: Trace GPU work for this share of the time only, such as 0.05, and estimate the
            rest. It is for programs that replay CUDA graphs, which tracing slows the most.
        metrics_port: Serve Prometheus metrics on this port. 0 picks a free one.
        metrics_host: The address to listen on. The endpoint has no authentication.
        registry: A `prometheus_client` registry for the metrics to join.
        max_series: How many kernels, scopes, lines and modules are told apart, each.
        dump_dir: Keep recent records, and save them in this folder on `dump()`, an unhandled
            exception, `dump_signal`, a slow scope or a hang.
        keep_seconds: How many seconds before the latest GPU work a dump covers.
        keep_bytes: The most memory that those records may take.
        dump_signal: Dump on this signal: `signal.SIGUSR1`, `SIGUSR2` or a real-time signal.
        slow_factor: Dump when a scope takes this many times its usual time.
        hang_timeout: Report launched work that makes no progress for this many seconds.
        max_dumps: How many dumps this watch keeps on disk. Routine ones are deleted first. The
            newest dump, and the latest of a hang and of an exception, are never deleted.
        max_dump_bytes: How many bytes its dumps may take together.
        on_batch: A plain function, not an async one, that gets each batch as a `Trace` on a
            background thread.
        **monitor_options: `output`, `overwrite`, `max_memory` and `interval`, as for `Monitor`.
            Rows past `max_memory` are dropped and counted, and never go to a temporary file.

    Example:
        with cm.Watch(metrics_port=9464, dump_dir="dumps", hang_timeout=60) as watch:
            for batch in loader:
                with cm.scope("step"):
                    train(batch)
        print(watch.stats("scope"))
    """

    def __init__(
        self,
        kinds: Kinds = "default",
        *,
        sample: float | None = None,
        metrics_port: int | None = None,
        metrics_host: str = "127.0.0.1",
        registry: CollectorRegistry | None = None,
        max_series: int = 200,
        dump_dir: str | os.PathLike[str] | None = None,
        keep_seconds: float = 30.0,
        keep_bytes: int = 128 << 20,
        dump_signal: int | None = None,
        slow_factor: float | None = None,
        hang_timeout: float | None = None,
        max_dumps: int = 10,
        max_dump_bytes: int = 1 << 30,
        on_batch: Callable[[Trace], object] | None = None,
        **monitor_options: Any,
    ) -> None:
        from cuda_monitor.recording.monitor import AlwaysOnMonitor

        _checks.share("sample", sample, optional=True)
        _checks.port("metrics_port", metrics_port, optional=True)
        _checks.host("metrics_host", metrics_host)
        _checks.whole_number("max_series", max_series)
        _checks.folder("dump_dir", dump_dir, optional=True)
        _checks.seconds("keep_seconds", keep_seconds)
        _checks.byte_count("keep_bytes", keep_bytes)
        _check_dump_signal(dump_signal)
        _checks.number("slow_factor", slow_factor, above=1, optional=True)
        _checks.seconds("hang_timeout", hang_timeout, optional=True)
        _checks.whole_number("max_dumps", max_dumps)
        _checks.byte_count("max_dump_bytes", max_dump_bytes)
        _checks.function("on_batch", on_batch, example="lambda trace: ...", optional=True)
        _checks.keywords(monitor_options, Watch, AlwaysOnMonitor)
        for name, value in (("dump_signal", dump_signal), ("slow_factor", slow_factor)):
            if value is not None and dump_dir is None:
                raise UsageError(f"{name} needs dump_dir, the folder for the dumps.")
        path = None if dump_dir is None else _writable_folder(dump_dir)

        self._monitor = AlwaysOnMonitor(kinds, on_batch=self._add_batch, **monitor_options)
        self._sample = sample
        if sample:
            self._monitor.prepare_sampling()
        self._on_batch = on_batch
        self._statistics = Statistics(max_series, sample)
        self._metrics_at = registry, metrics_host, metrics_port
        self._metrics_url: str | None = None
        self._recorder = FlightRecorder(
            BatchRing(keep_seconds, int(keep_bytes)),
            DumpFolder(path, max_dumps, int(max_dump_bytes)) if path else None,
            SlowScopes(slow_factor, max_series) if slow_factor else None,
            quiet_seconds=keep_seconds,
        )
        self._keeps_ring = path is not None or hang_timeout is not None
        self._watchdog = Watchdog(
            self._monitor, self._recorder, self._catch_up, dump_signal, hang_timeout
        )
        self._failures = FailureReporter()
        self._untraced_ns = 0
        self._batch_thread: int | None = None
        self._pid: int | None = None
        self._cleanup = ExitStack()

    def start(self) -> Self:
        """Start recording, with the metrics and the flight recorder if they were asked for.

        A watch that is started again goes on counting. One that is never stopped stops at exit.

        Returns:
            This watch.

        Raises:
            UnavailableError: There is no GPU driver, or a package is missing.

        Example:
            watch = cm.Watch(metrics_port=9464).start()
        """
        from cuda_monitor.live.capture.server import answer_if_possible

        if self.active:
            raise UsageError("This watch is recording already. Stop it, or make another.")
        if self._pid is not None:
            self._require_own_process()
        with ExitStack() as cleanup:
            metrics = publish(self._statistics, self._status, *self._metrics_at)
            self._metrics_url = cleanup.enter_context(metrics)
            self._monitor.start()
            self._pid = os.getpid()
            self._cleanup = cleanup = cleanup.pop_all()
        cleanup.enter_context(calling_at_exit(self._stop_quietly))
        if self._sample:
            cleanup.enter_context(sampling(self._monitor, self._sample))
        if self._keeps_ring:
            cleanup.enter_context(self._watchdog.running())
        has_all_work = self._keeps_ring and not self._sample
        answer_if_possible(cleanup, self._watchdog.latest_records if has_all_work else None)
        return self

    def stop(self, timeout: float | None = 30.0, *, detach: bool = False) -> Trace:
        """Wait for the launched work, and stop. `stats`, `recent` and `dump` still work afterwards.

        Args:
            timeout: The seconds after which unfinished work is counted as incomplete. None waits
                for as long as it takes.
            detach: Also remove the small cost that CUPTI leaves on every launch. See
                `Monitor.stop` for when that is safe.

        Returns:
            A trace with the health and info of the run, but no rows.

        Example:
            print(watch.stop().health)
        """
        if self._batch_thread == threading.get_ident():
            raise UsageError("on_batch cannot stop its own watch: stop it from another thread.")
        try:
            return self._monitor.stop(timeout=timeout, detach=detach)
        finally:
            if self._pid == os.getpid() and not self._monitor.active:
                self._cleanup.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.stop()
            return
        self._watchdog.on_exception(error, fatal=True)
        self._stop_quietly()

    @property
    def active(self) -> bool:
        """Whether it is recording."""
        return self._monitor.active

    @property
    def trace(self) -> Trace:
        """What `stop` returned."""
        return self._monitor.trace

    @property
    def metrics_url(self) -> str | None:
        """Where the metrics are served, if they are."""
        return self._metrics_url if self.active else None

    def stats(self, by: str = "name", *, recent: bool = False) -> Table:
        """Counts, times and quantiles of the work that has finished.

        Args:
            by: What a row stands for: a kernel's `"name"`, a `"scope"`, a `"line"`, a `"module"`
                or a `"device"`. `"step"` gives one row for the steps, once they are found.
            recent: Cover the last 30 to 60 seconds, and not the whole run.

        Returns:
            A record array. All but devices are in order of GPU time, largest first.

        Example:
            hottest = watch.stats("name", recent=True)[0]
            print(hottest["name"], hottest["p99_ns"])
        """
        self._catch_up()
        return self._statistics.table(by, recent=recent).view(Table)

    def recent(self) -> Trace:
        """The records that the flight recorder holds. It needs `dump_dir` or `hang_timeout`.

        Example:
            print(watch.recent().summary(by="scope"))
        """
        if not self._keeps_ring:
            raise UsageError("The flight recorder is off: pass dump_dir to Watch.")
        self._catch_up()
        return Trace(self._recorder.trace(), is_part=True)

    def dump(self) -> Path:
        """Save the records that the flight recorder holds as a trace in `dump_dir`.

        Returns:
            The trace's folder. Later dumps may delete it, to stay within `max_dumps`.

        Example:
            trace = cm.load(watch.dump())
        """
        self._catch_up()
        return self._recorder.dump("request", "The program asked for this dump.")

    def __repr__(self) -> str:
        serving = f", metrics at {self.metrics_url}" if self.metrics_url else ""
        return f"<Watch: {'recording' if self.active else 'not recording'}{serving}>"

    def _add_batch(self, batch: Trace) -> None:
        self._batch_thread = threading.get_ident()
        try:
            self._count_and_keep(batch._tables)
            if self._on_batch is not None:
                _checks.finished("on_batch", self._on_batch(batch))
        finally:
            self._batch_thread = None

    @remembering()
    def _count_and_keep(self, batch: Tables) -> None:
        with self._failures.catching("Updating the statistics"):
            untraced_ns, self._untraced_ns = self._untraced_ns, self._monitor.untraced_ns()
            held = self._monitor.held_work()
            self._statistics.add(batch, held, max(self._untraced_ns - untraced_ns, 0))
        if self._keeps_ring:
            with self._failures.catching("Updating the flight recorder"):
                self._recorder.add(batch)

    def _catch_up(self) -> None:
        """Have what has finished since the last batch delivered, unless called from `on_batch`."""
        if self._pid is None:
            raise UsageError("This watch has not been started: call start() first.")
        self._require_own_process()
        if self._batch_thread != threading.get_ident():
            self._monitor.deliver()

    def _require_own_process(self) -> None:
        if self._pid != os.getpid():
            raise UsageError("This watch belongs to the parent process. Start one in the child.")

    def _status(self) -> WatchStatus | None:
        if self._pid != os.getpid():
            return None
        return WatchStatus(
            memory={
                "records": self._monitor.memory_used(),
                "ring": self._recorder.nbytes,
                "steps": self._statistics.window_bytes,
            },
            stalled_seconds=self._watchdog.stalled_for(),
            hangs=self._watchdog.hangs,
            dumps=self._recorder.dumps,
        )

    def _stop_quietly(self) -> None:
        if self._pid == os.getpid():
            with self._failures.catching("Stopping"):
                self.stop(_EXIT_TIMEOUT)


def _check_dump_signal(value: object) -> None:
    """Other signals have a meaning of their own, which a dump would override."""
    allowed = (signal.SIGUSR1, signal.SIGUSR2, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
    if value is not None and not (isinstance(value, Integral) and value in allowed):
        raise UsageError(
            f"dump_signal must be signal.SIGUSR1, SIGUSR2 or a real-time signal, not {value!r}."
        )


def _writable_folder(dump_dir: str | os.PathLike[str]) -> Path:
    """An absolute path, as the program may change its working folder. It need not exist yet."""
    path = Path(os.path.expanduser(dump_dir)).absolute()
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(f"dump_dir cannot be {path}: {nearest} is not a writable folder.")
    return path
