"""The source files that a trace names: their short names, and the text of their lines.

A saved trace can come from anyone, and a report is passed on. So only Python source is read, and
only from regular files of a sane size.
"""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from importlib.util import decode_source

from cuda_monitor.analysis.focus import trace_extent
from cuda_monitor.analysis.names import printable
from cuda_monitor.analysis.origins import origin_table
from cuda_monitor.analysis.pieces import Pieces, as_pieces
from cuda_monitor.tables import Tables

LARGEST_FILE = 4 << 20
_LONGEST_LINE = 200


class SourceFiles:
    """The files of a trace's stacks. Each is read once, when a line of it is first asked for."""

    def __init__(self, trace: Tables | Pieces) -> None:
        tables = as_pieces(trace).outline
        frames, strings = origin_table(tables, "frames"), tables.strings
        self._functions = {
            (strings[file], line): strings[function]
            for file, line, function in frames[["file_id", "line", "function_id"]].tolist()
        }
        self._short = short_paths(file for file, _ in self._functions)
        self._recorded = tables.info.start or trace_extent(trace)[0]
        self._files: dict[str, _SourceFile] = {}

    def shortened(self, text: str) -> str:
        """The text with each whole path cut to as much as tells its file from the others."""
        return self._paths.sub(lambda path: self._short[path[0]], text) if self._short else text

    @cached_property
    def _paths(self) -> re.Pattern[str]:
        return re.compile(rf"(?<!\S)(?:{'|'.join(map(re.escape, self._short))})(?=:\d| \()")

    def text(self, file: str, line: int) -> str:
        """A line without its indentation, as printable text. Empty if it cannot be read.

        Of a file that was written since, a line is withheld if it is now in another function.
        """
        if file not in self._files:
            self._files[file] = _SourceFile(file)
        source = self._files[file]
        if not 0 < line <= len(source.lines):
            return ""
        function = self._functions.get((file, line), "")
        if source.written > self._recorded and not source.is_in(function, line):
            return ""
        text = source.lines[line - 1].strip().expandtabs(4)
        return printable(text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}…")

    @property
    def written_since(self) -> list[str]:
        """The short names of the files that were read, and are newer than the recording."""
        newer = (file for file, source in self._files.items() if source.written > self._recorded)
        return [self._short.get(file, file) for file in newer]


def short_paths(paths: Iterable[str]) -> dict[str, str]:
    """For each path, its shortest ending that no other has. `__init__.py` keeps its folder."""
    parts = {path: path.split("/") for path in paths}
    endings = Counter("/".join(own[cut:]) for own in parts.values() for cut in range(len(own)))
    found = {}
    for path, own in parts.items():
        shortest_first = ("/".join(own[cut:]) for cut in reversed(range(len(own))))
        telling = (e for e in shortest_first if endings[e] == 1 and not e.startswith("__"))
        found[path] = next(telling, path)
    return found


class _SourceFile:
    """A file that may not or cannot be read has no lines."""

    def __init__(self, file: str) -> None:
        self.lines: list[str] = []
        self.written = 0
        try:
            path = os.path.realpath(file)
            if path.endswith(".py") and os.path.isfile(path):
                status = os.stat(path)
                if status.st_size <= LARGEST_FILE:
                    with open(path, "rb") as stream:
                        # Unlike Python's parser, `splitlines` would also break at a form feed.
                        self.lines = decode_source(stream.read(LARGEST_FILE)).split("\n")
                    self.written = status.st_mtime_ns
        except (OSError, ValueError, SyntaxError, LookupError):
            pass

    def is_in(self, function: str, line: int) -> bool:
        """False only if the file defines this function, and the line lies outside it."""
        extents = self._definitions.get(function.rpartition(".")[2])
        return extents is None or any(first <= line <= last for first, last in extents)

    @cached_property
    def _definitions(self) -> dict[str, list[tuple[int, int]]]:
        found: dict[str, list[tuple[int, int]]] = {}
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse("\n".join(self.lines))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return found
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                found.setdefault(node.name, []).append((node.lineno, node.end_lineno or 0))
        return found
