"""Starts the recorder before a process's first CUDA work, and no earlier than it must.

Until then the process pays for one dictionary look-up an import. Starting late also means that
the framework has chosen its libcupti, and that a parent which only forks never attaches CUPTI,
which would not work in its children.
"""

from __future__ import annotations

import atexit
import os
import sys

# The package may not be importable in this interpreter, so its import hook is found by its path.
__path__.append(os.path.join(os.path.dirname(__file__), "../../../.."))

from . import driver, hooks, injection, libraries  # noqa: E402

TYPE_CHECKING = False  # Importing `typing` would slow down every interpreter's start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

    from cuda_monitor._import_hook import after_import, around_import
else:
    from ._import_hook import after_import, around_import

SETTINGS_VARIABLE = "CUDA_MONITOR_RUN"
EAGER_VARIABLE = "CUDA_MONITOR_RUN_EAGER"
_RECORDER = "cuda_monitor.cli.agent.recorder"
_START_PATIENCE = 8.0


class _Process:
    settings = os.environ.get(SETTINGS_VARIABLE)
    """Read at once, as the program may clear its environment."""
    started = False
    """Whether the start has been tried."""
    has_agent = False
    has_trigger = False
    eager = False
    """Whether CUDA could be entered at any moment, in a forked child too."""
    initialised_at_fork = False
    cut_off = False
    """Whether CUDA is unusable, as it is after a fork of a process that had initialised it."""


def install() -> None:
    """Arm every trigger."""
    if not _Process.settings:
        return
    around_import(
        _before_library,
        {
            **dict.fromkeys([*libraries.UNANNOUNCED, *libraries.WATCHERS], _watch_library),
            "nvtx": lambda module: _route_nvtx(),
        },
    )
    # The library cannot stand in once the program has taken CUPTI, but the agent can share that.
    around_import(
        lambda: None,
        {
            "cuda_monitor.recording.monitor": lambda own: _start_after(own.Monitor, "start"),
            "cuda_monitor.recording.listening": lambda own: _start_after(own, "listen"),
        },
    )
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
    atexit.register(_at_exit)
    if os.environ.get(EAGER_VARIABLE):
        _start_eagerly()


def start_within_driver(thread: int) -> None:
    """The injected library calls this while a thread is in `cuInit`, and records unless we do."""
    if _has_green_threads() and not _can_record(is_within_driver=True):
        return
    from threading import main_thread

    frame = sys._current_frames().get(thread) if _Process.has_trigger else None
    if module_name := libraries.being_imported(frame):
        after_import(module_name, injection.start_early)
        return
    is_triggered = libraries.is_one_calling(frame)
    # A start puts questions to torch, which may wait for this very call.
    if is_triggered and "torch" in sys.modules and thread == main_thread().ident:
        return  # `start_after_driver` will be called before that thread's next line.
    try:
        if _Process.settings:
            _start_aside(lambda: _start_within_driver(is_early=is_triggered))
    except RuntimeError:  # Python 3.12 starts no thread while it exits.
        _Process.started = injection.claim(injection.UNCLAIMED)


def start_after_driver(thread: int) -> None:
    """The injected library calls this after a `cuInit` within which no agent started.

    A library with a trigger may only have asked for the devices, as `torch.cuda.is_available()`
    does. The driver will not call again, so an extension could now use the GPU unseen.
    """
    frame = sys._current_frames().get(thread)
    if module_name := libraries.being_imported(frame):
        after_import(module_name, injection.start_early)
    elif _Process.settings and not _has_green_threads():
        is_triggered = libraries.is_one_calling(frame)
        _start_aside(lambda: _start_after_driver(is_triggered=is_triggered))


def start_before_driver(thread: int) -> None:
    """The injected library calls this before a framework's `cuInit`.

    It would have to stand in for a start after that call, which rules out v2 records.
    """
    frames = sys._current_frames()
    if _Process.settings and not (
        libraries.being_imported(frames.get(thread)) or _has_green_threads()
    ):
        is_threaded = len(frames) > 2  # One is the library's, which runs this.
        _start_aside(lambda: _start_before_driver(is_threaded=is_threaded))


def _start_before_driver(*, is_threaded: bool) -> None:
    if driver.may_have_devices():
        _start(is_early=True, may_be_outrun=is_threaded, is_threaded=is_threaded)


def _start_at_trigger() -> None:
    _start(is_threaded=not _Process.started and len(sys._current_frames()) > 1)


def _start_within_driver(*, is_early: bool) -> None:
    if _can_record(is_within_driver=True):
        injection.claim(injection.BY_AGENT)
        _preload_libcupti()
        _start(is_early=is_early)


def _start_after_driver(*, is_triggered: bool) -> None:
    if driver.has_devices():
        # A library with a trigger may have made a context, but launches nothing before its trigger.
        _start(is_early=True, may_be_outrun=not (is_triggered and driver.has_context()))


def _start_aside(start: Callable[[], object]) -> None:
    """Should the start need something that the waiting program holds, the program must go on."""
    from threading import Event, Thread

    has_ended = Event()

    def run() -> None:
        try:
            start()
        finally:
            has_ended.set()

    # A child that was forked in the middle of our imports would inherit their locks.
    os.register_at_fork(before=lambda: has_ended.wait(_START_PATIENCE))
    Thread(target=run, name="cuda-monitor-start", daemon=True).start()
    if not has_ended.wait(_START_PATIENCE) and not injection.has_stood_in():
        _say("goes on before recording has begun, so its first work may be lost: add --eager")


def _can_record(*, is_within_driver: bool = False) -> bool:
    """If the package is missing, unbuilt or too old, the process is left to the library."""
    problem, is_green = "gevent or eventlet has replaced its threads", _has_green_threads()
    try:
        if not is_green:
            __import__(_RECORDER, fromlist=["prepare"]).prepare(_Process.settings)
            return True
    except Exception as error:
        problem = f"{sys.executable} cannot load cuda_monitor ({error})"
    # The library would keep CUPTI from the monitors of a program that uses the package itself.
    needs_cupti = is_green and "cuda_monitor" in sys.modules
    is_spooled = not injection.claim(injection.BY_AGENT if needs_cupti else injection.UNCLAIMED)
    can_be_spooled = injection.PATH and not needs_cupti
    will_be_spooled = can_be_spooled and (is_within_driver or not driver.is_initialised())
    if not (is_spooled or will_be_spooled or _Process.started):
        _say(f"is not recorded: {problem}")
    elif is_green and not _Process.started:
        _say(f"gets no Python lines or scopes: {problem}")
    _Process.started = True
    return False


def _has_green_threads() -> bool:
    """The agent's threads wait in native code, which would stop the program if they were green."""
    get_ident = sys.modules["_thread"].get_ident
    return not isinstance(get_ident, type(len)) and not _Process.has_agent


def _start(
    *, is_early: bool = False, may_be_outrun: bool = False, is_threaded: bool = False
) -> None:
    """`is_threaded` says that another of Python's threads could begin to use CUDA meanwhile."""
    if _Process.cut_off or not _can_record():
        return
    if is_threaded and sys.modules[_RECORDER].is_cupti_unused():
        injection.stand_in()
    if injection.claim(injection.BY_AGENT):
        _Process.started = _Process.has_agent = True
        # Later callers call `start` too, which makes them wait until recording has begun.
        sys.modules[_RECORDER].start(
            _Process.settings, is_early=is_early, may_be_outrun=may_be_outrun
        )


def _start_eagerly() -> None:
    _start_at_trigger()
    if not _Process.eager:
        _Process.eager = True
        # Fork handlers run in the order of their registration. This one must come after those that
        # `_start` has just registered, which make threads and CUPTI usable in the child.
        os.register_at_fork(after_in_child=_start)


def _before_library() -> None:
    from importlib.util import find_spec

    _preload_libcupti()
    if not _Process.started and ("cuda_monitor" in sys.modules or find_spec("cuda_monitor")):
        _Process.has_trigger = injection.claim(injection.BY_TRIGGER)


def _preload_libcupti() -> None:
    """A copy that the user names must be loaded before a framework loads its own."""
    if path := os.environ.get("CUDA_MONITOR_LIBCUPTI"):
        try:
            import ctypes

            ctypes.CDLL(os.path.abspath(path), ctypes.RTLD_GLOBAL)
        except (ImportError, OSError):  # `_start` will meet the same problem, and report it.
            return


def _route_nvtx() -> None:
    """Let a later monitor hear a library that makes its first NVTX call before any CUDA call."""
    try:
        __import__(
            "cuda_monitor.recording.instruments.nvtx", fromlist=["route_to_cupti"]
        ).route_to_cupti()
    except Exception:  # `_start` will meet the same problem, and report it.
        return


def _watch_library(module: ModuleType) -> None:
    try:
        libraries.WATCHERS[module.__name__](module, _start_at_trigger)
    except (AttributeError, KeyError):  # No watcher, or a release that it does not fit.
        _start_eagerly()


def _start_after(owner: ModuleType, name: str) -> None:
    def start_if_attached() -> None:
        session = sys.modules["cuda_monitor.recording.session.session"]
        if session.current().attached and not _Process.started:
            _start(is_early=True)

    setattr(owner, name, hooks.followed(getattr(owner, name), start_if_attached))


def _before_fork() -> None:
    _Process.initialised_at_fork = _Process.started and driver.is_initialised()


def _in_forked_child() -> None:
    _Process.cut_off |= _Process.initialised_at_fork
    _Process.started = _Process.has_agent = False


def _at_exit() -> None:
    # An agent that was started by an exit handler came too late to add its own.
    if finish := getattr(sys.modules.get(_RECORDER), "finish", None):
        finish()
    if _Process.started or _Process.cut_off or not driver.has_context():
        return
    if injection.claim(injection.UNCLAIMED):
        _say("used CUDA in a way that started no recording: add --eager")


def _say(message: str) -> None:
    try:
        os.write(2, f"cuda-monitor: process {os.getpid()} {message}\n".encode(errors="replace"))
    except OSError:
        return
