"""Turns the finding of origins and the hooks in PyTorch on and off, as the session needs them."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import traceback
from collections.abc import Callable, Set
from functools import cache
from typing import Any

from cuda_monitor._import_hook import when_imported
from cuda_monitor._native.origins import current, operators, stacks, tensors, tree
from cuda_monitor.recording import compiled
from cuda_monitor.recording.interrupts import Errand, has_green_threads, new_lock
from cuda_monitor.recording.origins import torch_layout
from cuda_monitor.recording.origins.module_names import NamingThread

_EXPERIMENTS: dict[str, tuple[Callable[[Any], None], str]] = {
    "origins": (torch_layout.follow_autograd, "backward work has no lines or modules"),
    "operators": (torch_layout.hear_operators, "operators or their shapes are missing"),
    "tensors": (torch_layout.hear_allocator, "tensors are missing"),
    "collectives": (torch_layout.hear_nccl, "collectives have no sizes or groups"),
}
_EXPERIMENT_WAIT = 10.0
_NO_STACKS = "there are no lines or modules, as this Python's frames could not be read"
_GREEN = (
    "modules, backward lines and other details from PyTorch are missing, as gevent or eventlet has"
    " replaced this process's threads"
)

_lock = new_lock()
_kinds: set[str] = set()
failures: dict[str, str | None] = {}
"""For each kind whose experiment has run, what is missing because it failed."""
_torch: Any = None
_naming: NamingThread | None = None
_log = logging.getLogger(__name__)


def update(kinds: Set[str]) -> None:
    """Say which kinds are needed. Those without an experiment do not matter here."""
    with _lock:
        _kinds.clear()
        _kinds.update(kinds & _EXPERIMENTS.keys())
        _apply()


def failure(kind: str) -> str | None:
    """What a trace of this kind lacks, because Python or PyTorch is not laid out as expected."""
    return failures.get(kind) if can_read_stacks() else _NO_STACKS


@cache
def can_read_stacks() -> bool:
    """Whether the native code reads the same stack as `traceback` does."""
    stacks.follow_code_objects()
    node, expected = stacks.own_stack(), list(traceback.walk_stack(sys._getframe()))
    found = []
    while node:
        node, kind, description, index = tree.describe(node)
        if kind == tree.NodeKind.INSTRUCTION:
            found.append(stacks.locate(description, index))
    return found == [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in expected]


def _on_torch_imported(module: Any) -> None:
    global _torch
    with _lock:
        _torch = module
        _apply()


def _apply() -> None:
    global _naming
    if _kinds and not can_read_stacks():
        return
    needs_names = bool(_kinds) and _torch is not None
    for kind in sorted(_kinds - failures.keys()) if needs_names else ():
        failures[kind] = _experiment(kind)
    if needs_names and _naming is None and not has_green_threads():  # Naming waits in native code.
        _naming = NamingThread()
    current.turn(bool(_kinds))
    operators.turn("operators" in _kinds)
    tensors.turn("tensors" in _kinds)
    if _naming is not None and not needs_names:
        _naming.stop()
        _naming = None


def _experiment(kind: str) -> str | None:
    if has_green_threads():  # An experiment needs a real thread of its own.
        return _GREEN
    experiment, consequence = _EXPERIMENTS[kind]
    try:
        Errand(lambda: experiment(_torch)).wait(_EXPERIMENT_WAIT)
    except Exception as error:
        _log.debug("The experiment for %s failed.", kind, exc_info=True)
        return f"{consequence}, as this PyTorch is not laid out as expected: {error}"
    return None


def _after_fork() -> None:
    global _lock, _naming
    _lock, _naming = new_lock(), None
    _kinds.clear()


os.register_at_fork(after_in_child=_after_fork)
# Other threads may go on launching while the interpreter frees their frames.
atexit.register(current.turn, False)
when_imported("torch", _on_torch_imported)
compiled.listen()
