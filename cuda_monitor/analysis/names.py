"""Names that fit on a line."""

from __future__ import annotations

import re

_NOISE = re.compile(r"^void |(?:\(anonymous namespace\)|\b[A-Za-z_]\w*)::")
_WORD = re.compile(r"[A-Za-z_]\w*")
_TELLING = re.compile(r"functor|_kernel|kernel_|ops?$|^cutlass_", re.IGNORECASE)
_GENERIC = re.compile(r"^(?:gpu_kernel|[AB]?(?:U|Bi)naryFunctor|TensorList|func_wrapper)")
_LONGEST_PARSED, _ROOM_FOR_TAIL = 4096, 24


def printable(text: str) -> str:
    """The text on one line, with control codes written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def short_name(name: str, width: int = 60) -> str:
    """A printable name of at most `width` characters.

    A long C++ name loses its return type, namespaces and parameters. If that is not enough, its
    template arguments give way to the one that says what it computes. Then the middle goes.
    """
    if len(name) > _LONGEST_PARSED:
        name = name[: _LONGEST_PARSED // 2] + name[-_LONGEST_PARSED // 2 :]
    tail = width // 3 if width >= _ROOM_FOR_TAIL else 0
    if len(name) > width and (name.endswith(")") or name.startswith("void ")):
        name = _without_parameters(_NOISE.sub("", name))
        if len(name) > width:
            function, _, arguments = name.partition("<")
            words = (word for word in _WORD.findall(arguments) if not _GENERIC.match(word))
            telling = next(filter(_TELLING.search, words), None)
            if telling:
                name = f"{function}<{telling}>"
                tail = min(len(telling) + 2, 2 * tail)
    name = printable(name)
    if len(name) <= width:
        return name
    return f"{name[: width - tail - 1]}…{name[len(name) - tail :]}"


def _without_parameters(name: str) -> str:
    """The name up to the first parenthesis that follows a word, outside template arguments."""
    depth = 0
    for index, character in enumerate(name):
        if character == "<":
            depth += 1
        elif character == ">":
            depth -= 1
        elif character == "(" and depth == 0 and index and not name[index - 1].isspace():
            return name[:index]
    return name
