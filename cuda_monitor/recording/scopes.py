"""`cm.scope`: the parts that are not on the fast path."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Generator, Iterator
from enum import Enum
from types import CodeType, ModuleType
from typing import Any

from cuda_monitor._errors import UsageError
from cuda_monitor._import_hook import when_imported
from cuda_monitor._native.host import scopes
from cuda_monitor._native.host.scopes import scope
from cuda_monitor.recording import tasks, torch_compile

__all__ = ["scope"]


_DEEPEST = 8
_PRINTABLE_MODULES = ("builtins", "datetime", "decimal", "fractions", "pathlib", "uuid")
_PRINTABLE_TYPES = ("dtype", "device")


def _encode(metadata: dict[str, object]) -> str:
    import json

    try:
        return json.dumps(_plain(metadata, _DEEPEST))
    except Exception as error:  # A scope must never raise into the program.
        return json.dumps({"unreadable": type(error).__name__})


def _plain(value: Any, depth: int) -> object:
    """A value as JSON can hold it. Printing an unknown object could wait for the GPU."""
    kind = type(value)
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict | list | tuple | set | frozenset):
        if not depth:
            return "..."
        if isinstance(value, dict):
            return {str(_plain(key, 0)): _plain(item, depth - 1) for key, item in value.items()}
        return [_plain(item, depth - 1) for item in value]
    is_printable = kind.__module__.partition(".")[0] in _PRINTABLE_MODULES
    return str(value) if is_printable or kind.__name__ in _PRINTABLE_TYPES else f"<{kind.__name__}>"


def _decorate(name: str, metadata: dict[str, object], function: Any) -> Any:
    import inspect

    def call(*args: Any, **kwargs: Any) -> Any:
        with scope(name, **metadata):
            return function(*args, **kwargs)

    async def call_and_await(*args: Any, **kwargs: Any) -> Any:
        with scope(name, **metadata):
            return await function(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        """Enters the scope anew for each item, so that the caller's own work stays outside it."""
        generator = function(*args, **kwargs)
        if torch_compile.is_traced():
            return (yield from generator)
        advance, value = generator.send, None
        while True:
            try:
                with scope(name, **metadata):
                    item = [advance(value)]
            except StopIteration as stop:
                return stop.value
            try:
                # The item is popped from a list, so that no variable keeps it in memory while the
                # generator makes the next one.
                advance, value = generator.send, (yield item.pop())
            except BaseException as error:
                advance, value = generator.throw, error

    if inspect.isasyncgenfunction(function) or inspect.isclass(function):
        raise UsageError("cm.scope cannot decorate a class or async generator: use `with` in it.")
    if inspect.iscoroutinefunction(function):
        return functools.wraps(function)(call_and_await)
    return functools.wraps(function)(iterate if inspect.isgeneratorfunction(function) else call)


def _code_within(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def _hide_from_torch_compile(dynamo: ModuleType) -> None:
    """Have torch.compile pass over scopes, and never compile this module's functions.

    All decorated functions share the code of one wrapper, so they would share its limit on
    recompilations. Encoding metadata would be compiled whenever that holds a tensor.
    """
    codes = [code for each in (_decorate, _encode, _plain) for code in _code_within(each.__code__)]
    torch_compile.hide_scopes(dynamo, codes)


scopes.configure(tasks.enter, _encode, _decorate)
os.register_at_fork(after_in_child=scopes.after_fork)
when_imported("torch._dynamo", _hide_from_torch_compile)
