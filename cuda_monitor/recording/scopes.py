"""`cm.scope`: the parts that are not on the fast path."""

from __future__ import annotations

import functools
import os
from collections.abc import Generator
from typing import Any

from cuda_monitor._errors import UsageError
from cuda_monitor._native import scopes
from cuda_monitor._native.scopes import scope
from cuda_monitor.recording import tasks

__all__ = ["scope"]


def _encode(metadata: dict[str, object]) -> str:
    """Metadata as JSON. What JSON cannot hold is stored as text, and nothing raises."""
    import json

    try:
        return json.dumps(metadata, default=_plain, allow_nan=False)
    except Exception:
        return json.dumps({key: _text(value) for key, value in metadata.items()})


def _plain(value: Any) -> object:
    return value.item() if type(value).__module__ == "numpy" and not value.shape else _text(value)


def _text(value: object) -> str:
    # Printing a GPU array would wait for the GPU.
    if hasattr(type(value), "__cuda_array_interface__") or hasattr(type(value), "__dlpack__"):
        return f"<{type(value).__name__}>"
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"


def _decorate(name: str, metadata: dict[str, object], function: Any) -> Any:
    import inspect

    def call(*args: Any, **kwargs: Any) -> Any:
        with scope(name, **metadata):
            return function(*args, **kwargs)

    async def call_and_await(*args: Any, **kwargs: Any) -> Any:
        with scope(name, **metadata):
            return await function(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        """A scope for each step, since the caller's work goes on between them."""
        generator = function(*args, **kwargs)
        advance, value = generator.send, None
        while True:
            try:
                with scope(name, **metadata):
                    item = advance(value)
            except StopIteration as stop:
                return stop.value
            try:
                advance, value = generator.send, (yield item)
            except BaseException as error:
                advance, value = generator.throw, error

    if inspect.isasyncgenfunction(function):
        raise UsageError("cm.scope cannot decorate an async generator: use `with` inside it.")
    if inspect.iscoroutinefunction(function):
        return functools.wraps(function)(call_and_await)
    return functools.wraps(function)(iterate if inspect.isgeneratorfunction(function) else call)


scopes.configure(tasks.enter, _encode, _decorate)
os.register_at_fork(after_in_child=scopes.after_fork)
