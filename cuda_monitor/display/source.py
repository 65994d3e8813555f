"""The source files that a trace names: their short names, and the text of their lines.

A saved trace can come from anyone, and a report is passed on. So only Python source is read, and
only from regular files of a sane size.
"""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from importlib.util import decode_source
from types import CodeType

from cuda_monitor.analysis.focus import trace_extent
from cuda_monitor.analysis.names import printable
from cuda_monitor.analysis.origins import origin_table
from cuda_monitor.analysis.pieces import Pieces, as_pieces
from cuda_monitor.tables import Tables

LARGEST_FILE = 4 << 20
_LONGEST_LINE = 200
_CALLS_UNNAMED = re.compile(r"^\s*@|\b(?:def|for|yield|await|next)\b")
"""Lines that resume a generator, and a function's first, which torch.profiler gives for all."""


class SourceFiles:
    """The files of a trace's stacks. Each is read once, when a line of it is first asked for."""

    def __init__(self, trace: Tables | Pieces) -> None:
        tables = as_pieces(trace).outline
        frames, strings = origin_table(tables, "frames"), tables.strings
        self._functions = {
            (strings[file], line): strings[function]
            for file, line, function in frames[["file_id", "line", "function_id"]].tolist()
        }
        self._frames, self._strings = frames, strings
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

        Of a file that was written since, a line is withheld if its function has no code there.
        """
        if file not in self._files:
            self._files[file] = _SourceFile(file)
        source = self._files[file]
        if not 0 < line <= len(source.lines):
            return ""
        function = self._functions.get((file, line), "")
        if source.written > self._recorded and not source.has_code_at(function, line):
            return ""
        text = source.lines[line - 1].strip().expandtabs(4)
        return printable(text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}…")

    @property
    def written_since(self) -> list[str]:
        """The short names of the newer files that were read, and that do not fit the stacks.

        A checkout or a copy makes a file newer too, so its time alone does not show an edit.
        """
        newer = {file: own for file, own in self._files.items() if own.written > self._recorded}
        if not newer:
            return []
        edited = {
            file
            for (file, line), function in self._functions.items()
            if line and file in newer and not newer[file].has_code_at(function, line)
        }
        edited |= {
            file
            for file, line, function, callee in self._calls()
            if line and file in newer and newer[file].calls_only_elsewhere(function, line, callee)
        }
        return [self._short[file] for file in newer if file in edited]

    def _calls(self) -> set[tuple[str, int, str, str]]:
        """The file, line and function of each frame that calls another, and that one's function."""
        text, columns = self._strings, ["id", "parent_id", "file_id", "line", "function_id"]
        rows = self._frames[columns].tolist()
        places = {own: (text[file], line, text[function]) for own, _, file, line, function in rows}
        return {(*places[parent], text[name]) for _, parent, *_, name in rows if parent in places}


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

    def has_code_at(self, function: str, line: int) -> bool:
        """Whether a frame of this function can be at this line.

        Compilers and other releases of Python make up functions, so for a name that the file does
        not define, any code at the line will do.
        """
        if (own := self._code_lines.get(function.rpartition(".")[2])) is not None:
            return line in own
        return any(line in lines for lines in self._code_lines.values())

    def calls_only_elsewhere(self, function: str, line: int, callee: str) -> bool:
        """Whether the function calls this one by name, but not at this line.

        Lines that have moved often land on other code, and this shows it.
        """
        own = self._code_lines.get(function.rpartition(".")[2], set())
        name = callee.rpartition(".")[2]
        if line not in own or name.startswith("__") or _CALLS_UNNAMED.search(self.lines[line - 1]):
            return False
        call = re.compile(rf"(?<!def )\b{re.escape(name)}\(")
        calling = {number for number in own if call.search(self.lines[number - 1])}
        return bool(calling) and line not in calling

    @cached_property
    def _code_lines(self) -> dict[str, set[int]]:
        """The lines that have code, by the name of their function. Nothing of the file is run."""
        found: dict[str, set[int]] = {}
        try:
            with warnings.catch_warnings(action="ignore"):
                module = compile("\n".join(self.lines), "", "exec", dont_inherit=True, optimize=0)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return found
        waiting = [(module, module.co_name)]
        while waiting:
            code, outer = waiting.pop()
            # From Python 3.12 on, a comprehension runs in the frame of the function around it.
            name = outer if code.co_name.startswith("<") else code.co_name
            lines = {code.co_firstlineno, *(line for _, _, line in code.co_lines() if line)}
            found.setdefault(name, set()).update(lines)
            waiting += [(inner, name) for inner in code.co_consts if isinstance(inner, CodeType)]
        return found
