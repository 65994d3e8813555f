"""Keeps what Dynamo and Inductor know about each wrapper, as the program compiles.

Two of PyTorch's methods are wrapped, and both run whether or not a cache has the graph:
`AotAutograd.__call__` is handed Dynamo's graph, and `CompiledFxGraph.post_compile` finishes each
wrapper that comes of it. Nothing is parsed until someone asks.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from cuda_monitor._import_hook import hide_frame, when_imported
from cuda_monitor._support import warn
from cuda_monitor.recording.compiled.module_paths import ModulePaths
from cuda_monitor.recording.compiled.source import Source
from cuda_monitor.recording.compiled.traced import TracedGraph, copy_graph

MAX_BYTES = 128 * 2**20  # For wrappers, and again for graphs that wait for their backward pass.
_BYTES_PER_OPERATION = 500


@dataclass
class Compilation:
    """A wrapper's text, and the graphs that it was compiled from.

    Attributes:
        backward: The lowered backward graph, if that is what the wrapper runs.
        lines: The sources of its lines, once they have been asked for.
        packed: Its part of `packing.pack`, likewise.
    """

    traced: TracedGraph
    forward: str = ""
    backward: str = ""
    wrapper: str = ""
    lines: dict[int, tuple[Source, ...]] | None = field(default=None, compare=False)
    packed: bytes = field(default=b"", compare=False)

    def size(self) -> int:
        texts = len(self.forward) + len(self.backward) + len(self.wrapper)
        return texts + _BYTES_PER_OPERATION * len(self.traced.operations)


class _RecentCompilations:
    """Lists of compilations by key. The oldest keys are dropped beyond `MAX_BYTES`.

    Only compiling threads write, under Dynamo's lock or autograd's, and readers get tuples.
    """

    def __init__(self) -> None:
        self._by_key: dict[object, tuple[Compilation, ...]] = {}
        self._size = 0
        self.on_add: Callable[[], object] = lambda: None

    def get(self, key: object) -> tuple[Compilation, ...]:
        return self._by_key.get(key, ())

    def items(self) -> list[tuple[object, Compilation]]:
        return [(key, each) for key, kept in self._by_key.copy().items() for each in kept]

    def add(self, key: object, compilation: Compilation) -> None:
        if compilation not in self.get(key):
            self._by_key[key] = (*self.get(key), compilation)
            self._size += compilation.size()
        while self._size > MAX_BYTES and len(self._by_key) > 1:
            self.pop(next(iter(self._by_key)))
        self.on_add()

    def clear(self) -> None:
        self._by_key, self._size = {}, 0

    def pop(self, key: object) -> tuple[Compilation, ...]:
        dropped = self._by_key.pop(key, ())
        self._size -= sum(each.size() for each in dropped)
        return dropped


class _Compiling(threading.local):
    current: Compilation | None = None


by_wrapper = _RecentCompilations()  # By the file's name without `.py`, which is a hash of its text.
_by_graph_id = _RecentCompilations()  # Backward graphs are compiled when they are first needed.
_compiling = _Compiling()


@functools.cache
def install() -> None:
    when_imported("torch._dynamo.backends.common", _wrap_backend)
    when_imported("torch._inductor.output_code", _wrap_post_compile)


@contextmanager
def contained() -> Iterator[None]:
    """Turn an error into one warning, since the program must go on."""
    try:
        yield
    except Exception as error:
        _warn_once(type(error).__name__, error)


_warned: set[str] = set()


def _warn_once(kind: str, error: Exception) -> None:
    if kind not in _warned:
        _warned.add(kind)
        warn(
            f"cuda_monitor does not know this version of torch.compile ({error!r}). Compiled"
            " kernels may be reported at the call of the compiled function, not at their modules."
        )


def _wrap_backend(module: ModuleType) -> None:
    with contained():
        original: Callable[..., Any] = module.AotAutograd.__call__

        @functools.wraps(original)
        def call(*arguments: Any, **options: Any) -> Any:
            outer, _compiling.current = _compiling.current, None
            with contained():
                _compiling.current = _begin(arguments[1])
            try:
                return original(*arguments, **options)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                _compiling.current = outer

        module.AotAutograd.__call__ = call


def _begin(graph_module: Any) -> Compilation | None:
    tracer = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    if tracer is None:
        return None  # The graph is not Dynamo's.
    paths = ModulePaths(tracer.f_locals, tracer.f_globals)
    return Compilation(copy_graph(graph_module, paths.find))


def _wrap_post_compile(module: ModuleType) -> None:
    with contained():
        original: Callable[..., Any] = module.CompiledFxGraph.post_compile

        @functools.wraps(original)
        def post_compile(*arguments: Any, **options: Any) -> Any:
            with contained():
                _keep(arguments[0], options.get("graph_kwargs") or arguments[3])
            return original(*arguments, **options)

        module.CompiledFxGraph.post_compile = post_compile


def _keep(graph: Any, settings: dict[str, Any]) -> None:
    current, graph_id = _compiling.current, settings.get("graph_id")
    lowered = graph.inductor_post_grad_graph_str
    if settings.get("is_backward"):
        waiting = _by_graph_id.pop(graph_id)
        if current := (waiting[-1] if waiting else current):
            kept = Compilation(current.traced, current.forward, lowered, graph.source_code)
            by_wrapper.add(graph.cache_key, kept)
    elif current:
        current.forward = lowered
        kept = Compilation(current.traced, lowered, "", graph.source_code)
        by_wrapper.add(graph.cache_key, kept)
        if graph_id is not None and not settings.get("is_inference"):
            _by_graph_id.add(graph_id, kept)
