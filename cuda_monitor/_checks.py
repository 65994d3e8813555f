"""Checks of `Watch`'s arguments, so that a mistake shows at once and not in the hour of need."""

from __future__ import annotations

import inspect
import math
import os
import signal
from collections.abc import Iterable
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from cuda_monitor._errors import UsageError
from cuda_monitor._support import unknown_name

_ASYNC = (
    "Nothing would await it. Call it from a plain function, with asyncio.run or"
    " asyncio.run_coroutine_threadsafe."
)
_GENERATOR = "Nothing would iterate over it. Use a function without `yield`."


def _is(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def counts(**values: Any) -> None:
    """Each must be a whole number, at least 1."""
    for name, value in values.items():
        if not (_is(Integral, value) and value > 0):
            raise UsageError(f"{name} must be a whole number above 0, not {value!r}.")


def above(bound: float, *, optional: bool = False, **values: Any) -> None:
    """Each must be a finite number above `bound`, or None if `optional`."""
    for name, value in values.items():
        if not ((optional and value is None) or (_is(Real, value) and bound < value < math.inf)):
            raise UsageError(f"{name} must be a number above {bound}, not {value!r}.")


def port(value: Any) -> None:
    """It must be a TCP port, or None."""
    if value is not None and not (_is(Integral, value) and 0 <= value < 1 << 16):
        raise UsageError(f"metrics_port must be a number from 0 to 65535, not {value!r}.")


def function(on_batch: Any) -> None:
    """It must be None, or a function that does its work when it is called."""
    if on_batch is None:
        return
    if not callable(on_batch):
        raise UsageError(f"on_batch must be a function that takes a trace, not {on_batch!r}.")
    target = on_batch
    while isinstance(target, partial):
        target = target.func
    for each in (target, type(target).__call__):
        if inspect.iscoroutinefunction(each):
            raise UsageError(f"on_batch must be a plain function, not {on_batch!r}. {_ASYNC}")
        if inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each):
            raise UsageError(f"on_batch must be a plain function, not {on_batch!r}. {_GENERATOR}")


def finished(result: object) -> None:
    """What `on_batch` returned must not be work that has yet to start."""
    if inspect.iscoroutine(result):
        result.close()
        raise UsageError(f"on_batch returned a coroutine. {_ASYNC}")
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise UsageError(f"on_batch returned a generator. {_GENERATOR}")


def dump_signal(value: Any) -> None:
    """It must be a signal with no meaning of its own, which a dump would override, or None."""
    allowed = (signal.SIGUSR1, signal.SIGUSR2, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
    if value is not None and not (_is(Integral, value) and value in allowed):
        raise UsageError(
            f"dump_signal must be signal.SIGUSR1, SIGUSR2 or a real-time signal, not {value!r}."
        )


def dump_dir(value: Any, **dependants: Any) -> Path | None:
    """The folder as an absolute path, as the program may change its own. `dependants` need it."""
    if value is None:
        for name in (name for name, dependant in dependants.items() if dependant is not None):
            raise UsageError(f"{name} needs dump_dir, the folder for the dumps.")
        return None
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"dump_dir must be the path of a folder, not {value!r}.")
    path = Path(os.path.expanduser(value)).absolute()
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(f"dump_dir cannot be {path}: {nearest} is not a writable folder.")
    return path


def keywords(names: Iterable[str], *classes: type) -> None:
    """Each must be a parameter of one of the classes."""
    known = {name for each in classes for name in inspect.signature(each).parameters}
    for name in set(names) - known:
        raise unknown_name("option", name, known)
