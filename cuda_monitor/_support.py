"""Small helpers for messages: suggestions, optional imports and warnings that cannot raise."""

from __future__ import annotations

import importlib
import sys
import threading
import warnings
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType

from cuda_monitor._errors import MonitorWarning, UnavailableError, UnknownNameError

_OWN_FRAMES = ("cuda_monitor.", "contextlib", "threading")
held_warnings = threading.local()
"""A thread that sets `messages` to a list collects its warnings there, for another to give."""


def unknown_name(what: str, name: object, choices: Iterable[str]) -> UnknownNameError:
    """The error for a misspelt name, with the nearest choice or, failing that, all of them."""
    import difflib

    known = sorted(set(choices))
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
    return UnknownNameError(f"Unknown {what} {name!r}. {hint}")


def import_optional(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say in one line how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"{purpose} needs {package}: pip install {package}") from error


def warn(message: str) -> None:
    """Warn without raising: under `-W error`, a lost record must not end the job."""
    if (held := getattr(held_warnings, "messages", None)) is not None:
        held.append(message)
        return
    try:
        if level := _first_outside_frame():
            warnings.warn(message, MonitorWarning, stacklevel=level)
        else:
            warnings.warn_explicit(message, MonitorWarning, "cuda_monitor", 0)
    except MonitorWarning:
        with suppress(OSError, ValueError):
            print(f"cuda_monitor: {message}", file=sys.stderr)


def _first_outside_frame() -> int | None:
    """The stack level of the program's own code. None on one of our threads."""
    level, frame = 1, sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
        if frame.f_back is None:
            return None
        level, frame = level + 1, frame.f_back
    return level
