"""A trace's string table. Id 0 is the empty string, and every entry is valid Unicode."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Strings(tuple[str, ...]):
    """Distinct strings, indexed by id."""

    __slots__ = ()

    def __new__(cls, texts: Iterable[str] = ("",)) -> Strings:
        return super().__new__(cls, texts)

    def take(self, ids: NDArray[Any]) -> NDArray[np.object_]:
        """The string for each id. Equal ids share one object."""
        texts: NDArray[np.object_] = np.array(self, dtype=object)[ids]
        return texts


class StringsBuilder:
    """Gives each distinct string an id."""

    def __init__(self) -> None:
        self._ids = {"": 0}

    def add(self, text: str) -> int:
        """The id of `text`. Lone surrogates become backslash escapes."""
        if not text.isascii():
            text = text.encode("utf-8", "backslashreplace").decode()
        return self._ids.setdefault(text, len(self._ids))

    def find(self, text: str) -> int | None:
        """The id of `text`, if it has one."""
        return self._ids.get(text)

    def add_all(self, texts: Iterable[str]) -> NDArray[np.uint32]:
        """The id of each text: a map from another table's ids to this one's."""
        return np.fromiter(map(self.add, texts), np.uint32)

    def build(self) -> Strings:
        """The table so far."""
        return Strings(self._ids)
