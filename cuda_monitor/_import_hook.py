"""Acting on a module once the program has imported it, without importing it ourselves."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(module_name: str, function: Callable[[ModuleType], object]) -> None:
    """Call `function` with the module: now if it is imported, or else right after it first is.

    `function` runs inside the program's `import` statement, so it should not raise.
    """
    if sys.modules.get(module_name) is None:
        sys.meta_path.insert(0, _ImportWatcher(module_name, function))
    else:
        # Unlike a look in `sys.modules`, this waits for another thread that is still importing it.
        function(importlib.import_module(module_name))


class _ImportWatcher:
    """Has the other finders find one module, and gives it a loader that reports back.

    It stays in `sys.meta_path` afterwards: removing it could make an import on another thread,
    which is going through that list, skip a finder.
    """

    def __init__(self, module_name: str, function: Callable[[ModuleType], object]) -> None:
        self._module_name = module_name
        self._function: Callable[[ModuleType], object] | None = function
        self._searching_threads: set[int] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        thread = threading.get_ident()
        if name != self._module_name or not self._function or thread in self._searching_threads:
            return None
        self._searching_threads.add(thread)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching_threads.discard(thread)
        if spec is not None and spec.loader is not None:
            spec.loader = _ReportingLoader(spec, self._report)  # type: ignore[assignment]
        return spec

    def _report(self, module: ModuleType) -> None:
        function, self._function = self._function, None
        if function is not None:
            function(module)


class _ReportingLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, report: Callable[[ModuleType], None]) -> None:
        self._loader: Any = spec.loader
        self._spec = spec
        self._report = report

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._report(module)
