"""Acting on a module as the program imports it, without importing it ourselves.

`cuda-monitor run` loads this file by itself into every interpreter of a job, so it imports nothing
that would slow their start, and nothing else of this package.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Action = Callable[[], object]
    Hook = Callable[[ModuleType], object]


def around_import(before: Action, hooks: Mapping[str, Hook]) -> None:
    """As each named module is imported, call `before`, and afterwards its hook with the module.

    Digits that end a module's name are ignored.
    """
    sys.meta_path.insert(0, _Finder(before, hooks))


def when_imported(module_name: str, function: Hook) -> None:
    """Call `function` with the module: now if it is imported, or else right after it first is.

    `function` runs inside the program's `import` statement, so it should not raise. An import that
    is under way is not waited for, as its thread may be waiting for this one.
    """
    module = sys.modules.get(module_name)
    if module is None:
        waiting: dict[str, Hook] = {}
        waiting[module_name] = lambda module: waiting.pop(module_name, None) and function(module)
        around_import(lambda: None, waiting)
    elif is_being_imported(module_name):
        after_import(module_name, lambda: when_imported(module_name, function))
    else:
        function(module)


def is_being_imported(module_name: str) -> bool:
    """Whether some thread is running the module's code for its first import."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    return bool(getattr(spec, "_initializing", False))


def after_import(module_name: str, action: Action) -> None:
    """Do `action` as soon as an import that is under way has ended, on the importing thread."""
    from importlib import _bootstrap

    # Python has no hook for that moment, but a module's lock is held until then.
    lock = _bootstrap._get_module_lock(module_name)  # type: ignore[attr-defined]
    release = lock.release
    waiting = {module_name: action}

    def act_if_over() -> None:
        if not is_being_imported(module_name):
            waiting.pop(module_name, lambda: None)()

    def release_and_act() -> None:
        release()
        act_if_over()

    lock.release = release_and_act
    act_if_over()


class _Finder:
    """It stays in `sys.meta_path`: removing it could make another thread skip a finder."""

    def __init__(self, before: Action, hooks: Mapping[str, Hook]) -> None:
        self._before = before
        self._hooks = hooks
        self._searching: set[str] = set()  # Other finders may ask all the rest, as this one does.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        hook = self._hooks.get(name.rstrip("0123456789"))
        if hook is None or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self._before, hook)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, before: Action, hook: Hook) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._before = before
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._before()
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            hide_frame(error)
            raise
        self._hook(module)


def hide_frame(error: BaseException) -> None:
    """Take the caller out of the traceback. A bare `raise` does not put it back."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
