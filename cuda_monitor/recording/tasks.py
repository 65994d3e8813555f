"""Scopes in asyncio tasks.

Tasks take turns on one thread, so a scope that is open across an `await` must not claim what
other tasks launch meanwhile. asyncio has no hook for a switch of tasks, but every task resumes
through its loop's `call_soon`. While such scopes are open, that is wrapped to mark their turns.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

from cuda_monitor._native.host.scopes import Scope

_stack: ContextVar[tuple[_TaskScope, ...]] = ContextVar("cuda_monitor scopes", default=())


class _TaskScope:
    """One entry into a scope. Child tasks inherit it, and can outlive it."""

    def __init__(self, scope: Scope, turns: _CallSoonWrapper) -> None:
        self.scope = scope
        self.turns = turns
        self.is_open = True

    def exit(self) -> None:
        self.is_open = False
        self.turns.leave()


class _CallSoonWrapper:
    """Stands in for one loop's `call_soon`. A turn is one callback: a task's run to an `await`."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._call_soon = loop.call_soon
        self._had_own = "call_soon" in vars(loop)
        self._open = 0
        self._running: tuple[_TaskScope, ...] = ()
        self._in_marked_turn = False
        self._end_is_due = False
        loop.call_soon = self

    def __call__(
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> Any:
        if context is not None and any(entry.is_open for entry in context.get(_stack, ())):
            return self._call_soon(self._take_turn, callback, *args, context=context)
        return self._call_soon(callback, *args, context=context)

    def enter(self, scope: Scope) -> _TaskScope:
        entry = _TaskScope(scope, self)
        self._open += 1
        _stack.set((*(outer for outer in _stack.get() if outer.is_open), entry))
        self._switch_to(_stack.get())
        if not self._in_marked_turn and not self._end_is_due:
            # This turn was scheduled before the scope opened, so `_take_turn` will not see it end.
            # A callback at the front of the loop's queue runs right after it, and marks the end.
            self._end_is_due = True
            handle = self._call_soon(self._end_turn, context=Context())
            if ready := getattr(self._loop, "_ready", None):
                ready.remove(handle)
                ready.appendleft(handle)
        return entry

    def leave(self) -> None:
        self._open -= 1
        if not self._open and vars(self._loop).get("call_soon") is self:
            if self._had_own:
                self._loop.call_soon = self._call_soon
            else:
                del self._loop.call_soon

    def _take_turn(self, callback: Callable[..., object], *args: Any) -> None:
        self._switch_to(_stack.get())
        self._in_marked_turn = True
        try:
            callback(*args)
        finally:
            self._in_marked_turn = False
            self._switch_to(())

    def _end_turn(self) -> None:
        self._end_is_due = False
        self._switch_to(())

    def _switch_to(self, stack: tuple[_TaskScope, ...]) -> None:
        stack = tuple(entry for entry in stack if entry.is_open and entry.turns is self)
        for entry in reversed(self._running):
            if entry.is_open and entry not in stack:
                entry.scope._suspend()
        for entry in stack:
            entry.scope._resume()
        self._running = stack


def enter(scope: Scope, loop: Any) -> Callable[[], None] | None:
    """Tie a scope to the running task, if there is one. Returns what to call when it closes."""
    if sys.modules["asyncio"].current_task(loop) is None or not hasattr(loop, "__dict__"):
        return None
    turns = loop.call_soon
    return (
        (turns if isinstance(turns, _CallSoonWrapper) else _CallSoonWrapper(loop)).enter(scope).exit
    )
