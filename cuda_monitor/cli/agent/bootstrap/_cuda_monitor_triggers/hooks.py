"""Running code around a call, without showing in any traceback."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import ModuleType

    from cuda_monitor._import_hook import hide_frame

    Action = Callable[[], object]
else:
    from ._import_hook import hide_frame


def before_call(module: ModuleType, names: Iterable[str], action: Action) -> Action:
    """Do `action` when one of a module's functions is first called, then put them all back.

    The result puts them back sooner.
    """
    return _at_first_call(module, names, action, preceded)


def after_call(module: ModuleType, names: Iterable[str], action: Action) -> Action:
    """Like `before_call`, but as the function returns."""
    return _at_first_call(module, names, action, followed)


def _at_first_call(
    module: ModuleType,
    names: Iterable[str],
    action: Action,
    wrap: Callable[[Callable[..., object], Action], object],
) -> Action:
    originals = {name: getattr(module, name) for name in names if hasattr(module, name)}
    armed = True

    def disarm() -> None:
        nonlocal armed
        if armed:
            armed = False
            vars(module).update(originals)

    def trip() -> None:
        if armed:  # A wrapper lives on wherever it was imported by name.
            action()
            disarm()

    vars(module).update({name: wrap(function, trip) for name, function in originals.items()})
    return disarm


def preceded(function: Callable[..., object], action: Action) -> Callable[..., object]:
    """A function that does `action` first."""
    return _between(action, function, lambda: None)


def followed(function: Callable[..., object], action: Action) -> Callable[..., object]:
    """A function that does `action` as it returns."""
    return _between(lambda: None, function, action)


def _between(
    before: Action, function: Callable[..., object], after: Action
) -> Callable[..., object]:
    from functools import wraps

    @wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        before()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        after()
        return result

    return call
