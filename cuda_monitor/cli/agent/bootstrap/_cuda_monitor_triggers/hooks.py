"""Running code around an import or before a call, without showing in any traceback."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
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


def before_call(module: ModuleType, names: Iterable[str], action: Action) -> Action:
    """Do `action` when one of a module's functions is first called, then put them all back.

    The result puts them back sooner.
    """
    originals = {name: getattr(module, name) for name in names if hasattr(module, name)}
    armed = True

    def disarm() -> None:
        nonlocal armed
        armed = False
        vars(module).update(originals)

    def trip() -> None:
        if armed:  # A wrapper lives on wherever it was imported by name.
            action()
            disarm()

    vars(module).update({name: preceded(function, trip) for name, function in originals.items()})
    return disarm


def preceded(function: Callable[..., object], action: Action) -> Callable[..., object]:
    """A function that does `action` first."""
    from functools import wraps

    @wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        action()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            _hide_frame(error)
            raise

    return call


class _Finder:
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
            _hide_frame(error)
            raise
        self._hook(module)


def _hide_frame(error: BaseException) -> None:
    """Take the caller out of the traceback. A bare `raise` does not put it back."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
