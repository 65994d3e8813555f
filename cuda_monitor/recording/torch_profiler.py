"""Make way for torch.profiler.

If it finds CUPTI's subscription taken when it first starts, it records no GPU work for the rest
of the process. If it finds it free, it takes over the classic buffer callbacks unannounced. So
the two functions through which it starts and stops are wrapped, to pause our recording meanwhile.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from cuda_monitor._support import warn

_MODULE = "torch.autograd.profiler"


class _Handover:
    """Wraps the functions, at once or as soon as their module is imported."""

    def __init__(self, pause: Callable[[], None], resume: Callable[[], None]) -> None:
        self._pause = pause
        self._resume = resume
        self.active = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                self.wrap(module)

            spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec

    def wrap(self, module: Any) -> None:
        prepare = getattr(module, "_prepare_profiler", None)
        disable = getattr(module, "_disable_profiler", None)
        if prepare is None or disable is None:
            return

        @functools.wraps(prepare)
        def pause_then_prepare(*args: Any, **kwargs: Any) -> Any:
            self._switch(True)
            try:
                return prepare(*args, **kwargs)
            except BaseException:
                self._switch(False)
                raise

        @functools.wraps(disable)
        def disable_then_resume(*args: Any, **kwargs: Any) -> Any:
            try:
                return disable(*args, **kwargs)
            finally:
                self._switch(False)

        module._prepare_profiler = pause_then_prepare
        module._disable_profiler = disable_then_resume

    def _switch(self, active: bool) -> None:
        self.active = active
        try:
            (self._pause if active else self._resume)()
        except Exception as error:
            warn(f"Could not make way for torch.profiler, or go on after it: {error}")


_handover: _Handover | None = None


def make_way(pause: Callable[[], None], resume: Callable[[], None]) -> None:
    """From now on, call `pause` before torch.profiler starts and `resume` after it stops."""
    global _handover
    if _handover is None:
        _handover = _Handover(pause, resume)
        if _MODULE in sys.modules:
            _handover.wrap(sys.modules[_MODULE])
        else:
            sys.meta_path.insert(0, _handover)


def has_run() -> bool:
    """Whether torch.profiler can be what holds CUPTI. torch has no way to ask outright."""
    return _MODULE in sys.modules


def is_active() -> bool:
    """Whether torch.profiler is recording, or warming up to."""
    module = sys.modules.get(_MODULE)
    if getattr(module, "_is_profiler_enabled", False):
        return True
    if _handover is not None:
        return _handover.active
    # In a schedule's warm-up it records without saying so. Searching the heap is slow, so do it
    # only if a profiler has registered its step counter.
    if not getattr(getattr(module, "KinetoStepTracker", None), "_step_dict", None):
        return False
    profile = sys.modules["torch.profiler"].profile
    return any(
        isinstance(found, profile)
        and getattr(getattr(found, "current_action", None), "name", "") == "WARMUP"
        for found in gc.get_referrers(profile)
    )
