"""A trace as pieces in time order, so that only a few of them need be in memory at once.

A question is asked of each piece, perhaps in another process, and the answers are merged in order.
A trace that is in memory is one piece, so there is one way to answer for every size.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias, TypeVar

from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.work import WORK_COLUMNS, Work, gpu_work
from cuda_monitor.tables import Tables, concat, schema

Answer = TypeVar("Answer")
Needs: TypeAlias = Mapping[str, Collection[str] | None]
"""The tables that a question reads, each with its columns, or with None for all of them."""

EVER = (1 << 63) - 1
LAUNCHED: Needs = dict.fromkeys((*schema.GPU_TABLES, *schema.HOST_TABLES))
"""GPU work, with the calls and the scopes that launched it."""
ATTRIBUTED: Needs = {**LAUNCHED, "operators": None}
WORK: Needs = {**dict.fromkeys(schema.GPU_TABLES), "kernels": WORK_COLUMNS}
"""All that `Piece.work` reads, which is half of a kernel's columns."""
LAUNCHED_WORK: Needs = {**LAUNCHED, **WORK}


@dataclass(frozen=True, eq=False)
class Piece:
    """The rows that began from `start` until `end`, with the context that explains them.

    Each piece has its own strings, so answers name things by text and never by a string's id.
    """

    tables: Tables
    start: int = 0
    end: int = EVER
    busy_until: int = 0
    """No GPU work of an earlier piece ends after this."""
    unselected: Tables | None = None
    """If `tables` is a selection from the piece, the piece as it was read."""

    @cached_property
    def work(self) -> Work:
        return gpu_work(self.tables)


class Pieces(ABC):
    """A trace, or a selection from one."""

    cuts: Sequence[int] = ()
    """When each piece but the first starts."""
    name = ""
    """What an exported report calls it, if its program is not known."""

    @property
    @abstractmethod
    def outline(self) -> Tables:
        """The info, the health, the origins and each table's columns, but perhaps no rows."""

    @abstractmethod
    def map(
        self,
        ask: Callable[[Piece], Answer],
        needs: Needs | None = None,
        during: Intervals | None = None,
    ) -> Iterator[Answer]:
        """The answer of each piece in turn, and of at least one. `ask` must be fit to pickle.

        A piece may lack what is not in `needs`, and be cut short or skipped outside `during`.
        """

    def narrowed(
        self, keep: Callable[[Tables], Tables], needs: Needs, during: Intervals | None = None
    ) -> Pieces:
        """What `keep` leaves of each piece. It reads `needs`, and keeps nothing but in `during`."""
        return _NarrowedPieces(self, keep, needs, during)

    @property
    def unselected(self) -> Pieces:
        """The pieces before any narrowing, which are quicker to read."""
        return self

    def gather(self, needs: Needs | None = None) -> Tables:
        """All the pieces in memory at once."""
        parts = list(self.map(_tables, needs))
        whole = parts[0] if len(parts) == 1 else concat(parts)
        return replace(whole, health=self.outline.health) if self.cuts else whole


class WholeTrace(Pieces):
    """A trace that is in memory, as its only piece."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    @property
    def outline(self) -> Tables:
        return self._tables

    def map(
        self,
        ask: Callable[[Piece], Answer],
        needs: Needs | None = None,
        during: Intervals | None = None,
    ) -> Iterator[Answer]:
        yield ask(Piece(self._tables))

    def narrowed(
        self, keep: Callable[[Tables], Tables], needs: Needs, during: Intervals | None = None
    ) -> Pieces:
        return _NarrowedTrace(self, keep, needs)


class _NarrowedTrace(WholeTrace):
    """A selection from a trace in memory, which is made when it is first needed."""

    def __init__(self, source: WholeTrace, keep: Callable[[Tables], Tables], needs: Needs) -> None:
        self._source, self._keep, self._needs = source, keep, needs

    @cached_property
    def _tables(self) -> Tables:  # type: ignore[override]
        return self._keep(self._source.outline)

    def gather(self, needs: Needs | None = None) -> Tables:
        """No time goes into selecting from tables that are not needed."""
        if needs is None or "_tables" in vars(self):
            return self._tables
        whole, names = self._source.outline, {*needs, *self._needs}
        arrays = {name: rows for name, rows in whole.arrays.items() if name in names}
        return self._keep(replace(whole, arrays=arrays))


def as_pieces(trace: Tables | Pieces) -> Pieces:
    """Tables as one piece, and pieces as they are."""
    return WholeTrace(trace) if isinstance(trace, Tables) else trace


def needs_of(*several: Needs) -> Needs:
    """What all these questions read together."""
    found: dict[str, Collection[str] | None] = {}
    for needs in several:
        for table, columns in needs.items():
            known = found.get(table, ())
            found[table] = None if known is None or columns is None else {*known, *columns}
    return found


class _NarrowedPieces(Pieces):
    def __init__(
        self,
        source: Pieces,
        keep: Callable[[Tables], Tables],
        needs: Needs,
        during: Intervals | None,
    ) -> None:
        self._source, self._keep, self._needs, self._during = source, keep, needs, during
        self.cuts = source.cuts

    @property
    def outline(self) -> Tables:
        return self._source.outline

    @property
    def unselected(self) -> Pieces:
        return self._source.unselected

    def map(
        self,
        ask: Callable[[Piece], Answer],
        needs: Needs | None = None,
        during: Intervals | None = None,
    ) -> Iterator[Answer]:
        if needs is not None and not needs.keys() & self.outline.arrays.keys():
            return self._source.map(ask, needs)
        if needs is not None:
            # Of a table for which the selection names no columns, any can decide what is kept.
            others = dict.fromkeys(needs.keys() - self._needs.keys())
            needs = needs_of(needs, self._needs, others)
        during = self._during if during is None else during
        return self._source.map(partial(_ask_kept, ask, self._keep), needs, during)


def _ask_kept(
    ask: Callable[[Piece], Answer], keep: Callable[[Tables], Tables], piece: Piece
) -> Answer:
    unselected = piece.unselected or piece.tables
    return ask(replace(piece, tables=keep(piece.tables), unselected=unselected))


def _tables(piece: Piece) -> Tables:
    return piece.tables
