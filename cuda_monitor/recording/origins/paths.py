"""Reads a path of the native tree: what the nodes from the root to an origin add up to."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from cuda_monitor._native.origins import stacks, tree
from cuda_monitor._native.origins.operators import PackedKind
from cuda_monitor._native.origins.tree import NodeKind
from cuda_monitor.analysis.units import counted
from cuda_monitor.recording import compiled
from cuda_monitor.recording.origins import torch_layout
from cuda_monitor.recording.origins.module_names import ModuleName, join_paths
from cuda_monitor.tables.operator_settings import SETTINGS, spell_settings
from cuda_monitor.tables.user_code import is_user_file

_FRAMEWORKS = ("torch", "triton", "jax", "cupy", "numba")
_ENGINE_ENTRY = "_engine_run_backward"
_AUTOGRAD_FILE = "torch/autograd/__init__.py"

adopted_framework_folders: set[str] = set()
"""Those of other processes, whose paths are read here."""


class StackLevel(NamedTuple):
    """A frame, with a link to that of its caller."""

    id: int
    caller: StackLevel | None
    file: str
    line: int
    function: str
    is_user: bool
    outermost_file: str


class CallSite(NamedTuple):
    """What is known of a call. What is unknown is empty."""

    level: StackLevel | None = None
    model: str = ""
    module: str = ""
    scopes: tuple[str, ...] = ()
    operator: str = ""
    inputs: str = ""
    is_backward: bool = False
    wrapper: StackLevel | None = None
    """The line of a file of torch.compile's that made the call, if its sources are known."""


class PathReader:
    """Remembers each node that it has read, since paths share most of theirs."""

    def __init__(self) -> None:
        self._sites = {0: CallSite()}

    def __len__(self) -> int:
        return len(self._sites)

    def site_and_sources(self, node: int) -> tuple[CallSite, list[CallSite]]:
        """Where a call came from and, for a fused kernel, each operation in it."""
        site = self._read(node)
        if site.wrapper is None:
            return site, []
        sources = [
            _compiled_site(site, source)
            for source in compiled.sources(site.wrapper.file, site.wrapper.line)
        ]
        # A library's kernel has an operator of PyTorch's, and a generated one at most its own name.
        if not sources or "::" in site.operator:
            return (sources or [site])[0]._replace(operator=site.operator, inputs=site.inputs), []
        return sources[0], sources if len(sources) > 1 else []

    def _read(self, node: int) -> CallSite:
        unread = []
        while node not in self._sites:
            unread.append(node)
            node = tree.describe(node)[0]
        site = self._sites[node]
        for node in reversed(unread):
            site = self._sites[node] = self._extended(site, node)
        return site

    def _extended(self, site: CallSite, node: int) -> CallSite:
        parent, kind, first, second = tree.describe(node)
        if kind == NodeKind.INSTRUCTION:
            return _with_frame(site, *stacks.locate(first, second))
        if kind == NodeKind.MODULE:
            name = ModuleName.of(first)
            is_inside = name.is_lone and site.model
            return site if is_inside else site._replace(model=name.model, module=name.path)
        if kind == NodeKind.SCOPE:
            return site._replace(scopes=(*site.scopes, text(first)))
        if kind == NodeKind.OPERATOR:
            return site._replace(operator=operator_text(first), inputs=inputs_text(second))
        if kind == NodeKind.BACKWARD:
            return self._backward(self._read(_between(second, first) if second else first), parent)
        # The forward pass was not seen. The line of `backward()` is known if that made a call.
        started = self._read(first)
        is_start = any(level.file.endswith(_AUTOGRAD_FILE) for level in levels(started.level))
        return self._backward(started if is_start else CallSite(), parent)

    def _backward(self, forward: CallSite, own_stack: int) -> CallSite:
        """The forward operation's frames, then any that autograd's engine has called."""
        called = []
        for node in _ancestors(own_stack):
            _, kind, first, second = tree.describe(node)
            if kind == NodeKind.INSTRUCTION and stacks.locate(first, second)[2] == _ENGINE_ENTRY:
                break
            called.append(node)
        site = forward._replace(operator="", inputs="", is_backward=True, wrapper=None)
        for node in reversed(called):
            site = self._extended(site, node)
        return site


def levels(innermost: StackLevel | None) -> Iterable[StackLevel]:
    """A stack from the inside out."""
    while innermost is not None:
        yield innermost
        innermost = innermost.caller


def text(text_id: int) -> str:
    """A text of the tree."""
    return tree.text(text_id).decode("utf-8", "backslashreplace")


def operator_text(text_id: int) -> str:
    """An operator's name. That of a backward function is part of the engine's own around it."""
    return text(text_id).removeprefix("autograd::engine::evaluate_function: ")


def inputs_text(text_id: int) -> str:
    """An operator's packed inputs, as in `float32[8, 3, 9, 9], float32[4, 3, 3, 3], stride=(2, 2)`.

    A list of tensors is given by the sum of its elements, as in `float32[5000] in 12 tensors`.
    """
    words, tensors, settings = array("q", tree.text(text_id)).tolist(), [], {}
    operator = ""
    while words:
        kind, count, *words = words
        number, values, words = kind % PackedKind.TENSOR_LIST, words[:count], words[count:]
        if kind & PackedKind.SETTING:
            values = list(map(bool, values)) if kind & PackedKind.IS_TRUTH else values
            index, position = divmod(number, PackedKind.POSITIONS)
            operator = list(SETTINGS)[index]
            settings[position] = str(values if kind & PackedKind.IS_LIST else values[0])
        elif name := torch_layout.type_names.get(number):  # An absent tensor has no type.
            is_list = kind & PackedKind.TENSOR_LIST
            sizes = f"{values[1:]} in {counted(values[0], 'tensor')}" if is_list else values
            tensors.append(f"{name}{sizes}")
    return ", ".join([*tensors, *spell_settings(operator, settings)])


def _ancestors(node: int) -> list[int]:
    """A node and those above it, from the inside out."""
    found = []
    while node:
        found.append(node)
        node = tree.describe(node)[0]
    return found


def _between(earlier: int, later: int) -> int:
    """For an operation that made no call: the innermost function that both neighbours were in."""
    shared = 0
    for before, after in zip(_ancestors(earlier)[::-1], _ancestors(later)[::-1], strict=False):
        if before != after:
            is_one_function = tree.describe(before)[1:3] == tree.describe(after)[1:3]
            return after if is_one_function else shared or later
        shared = after
    return shared or later


def _with_frame(site: CallSite, file: str, line: int, function: str) -> CallSite:
    level = _level(site.level, file, line, function)
    if compiled.is_generated(file) and compiled.sources(file, line):
        return site._replace(level=level, wrapper=level)
    return site._replace(level=level, wrapper=None if level.is_user else site.wrapper)


def _level(caller: StackLevel | None, file: str, line: int, function: str) -> StackLevel:
    outermost_file = caller.outermost_file if caller else file
    # Libraries run code from strings too. It is the user's only in `python -c`.
    is_user = _is_own_file(file) and (file != "<string>" or file == outermost_file)
    place = f"{file}\0{function}".encode("utf-8", "backslashreplace")
    level_id = tree.add_node(caller.id if caller else 0, NodeKind.LINE, place, line)
    if not level_id and caller:
        return caller
    return StackLevel(level_id, caller, file, line, function, is_user, outermost_file)


def framework_folders() -> list[str]:
    """A framework that was built from source is not in a folder of installed packages."""
    paths = (getattr(sys.modules.get(name), "__path__", ()) for name in _FRAMEWORKS)
    return [*(f"{folder}/" for each in paths for folder in each), *adopted_framework_folders]


@lru_cache(maxsize=4096)
def _is_own_file(file: str) -> bool:
    return is_user_file(file) and not file.startswith(tuple(framework_folders()))


def _compiled_site(site: CallSite, source: compiled.Source) -> CallSite:
    """The stack down to the wrapper, then the frames that torch.compile traced."""
    level = site.wrapper
    for frame in source.frames:
        level = _level(level, *frame)
    return site._replace(
        level=level,
        model=source.model or site.model,
        module=source.module if source.model else join_paths([site.module, source.module]),
        operator=source.operator,
        inputs="",
        is_backward=site.is_backward or source.is_backward,
    )
