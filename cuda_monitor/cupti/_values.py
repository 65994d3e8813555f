"""Values that cross the binding: what callers may pass in, and what comes back."""

from __future__ import annotations

import ctypes
import logging
import operator
from _ctypes import CFuncPtr
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple, SupportsIndex, TypeVar

from cuda_monitor._errors import CuptiError, UsageError
from cuda_monitor._support import unknown_name
from cuda_monitor.cupti._enums import ActivityKind, CallbackDomain, CallbackSite, Result
from cuda_monitor.cupti._records import FAMILY_OF

_Enum = TypeVar("_Enum", bound=IntEnum)
Named = SupportsIndex | str
_log = logging.getLogger(__name__)


class RecordLayout(NamedTuple):
    """One kind's records: their size, and each field id's offset and size."""

    size: int
    fields: dict[int, tuple[int, int]]


class Buffer(NamedTuple):
    """A buffer that CUPTI filled, with the layout of each kind."""

    data: bytes
    layouts: dict[int, RecordLayout]


class Callback(NamedTuple):
    """What a handler is told. The last four are set for runtime and driver calls."""

    domain: CallbackDomain
    id: int
    site: CallbackSite | None = None
    function: str | None = None
    symbol: str | None = None
    correlation_id: int | None = None


def check(function: str, code: int, detail: str = "") -> None:
    """Raise `CuptiError` unless `code` is success."""
    if code != Result.SUCCESS:
        # From the headers: without a driver, CUPTI cannot even name its own results.
        name = f"CUPTI_{Result(code).name}" if code in set(Result) else f"result {code}"
        raise CuptiError(function, name, code, detail)


@contextmanager
def ignoring_cupti_errors(reason: str) -> Iterator[None]:
    """Log a `CuptiError` from the block, with the reason why it does not matter, and go on."""
    try:
        yield
    except CuptiError as error:
        _log.debug("%s. Going on, since %s.", error, reason)


def member(enum: type[_Enum], value: Named) -> _Enum:
    """The member with this name or value."""
    try:
        if isinstance(value, bool):
            raise TypeError
        return enum[value.upper()] if isinstance(value, str) else enum(operator.index(value))
    except (KeyError, ValueError, TypeError):
        raise unknown_name(enum.__name__, value, map(str.lower, enum.__members__)) from None


def unsigned_number(value: object, bits: int, what: str) -> int:
    """`value`, if it is a whole number that fits in so many bits."""
    if not isinstance(value, SupportsIndex) or not 0 <= operator.index(value) < 1 << bits:
        raise UsageError(f"{what} takes an unsigned {bits}-bit whole number, not {value!r}.")
    return operator.index(value)


def field_ids(kind: ActivityKind, fields: Iterable[Named] | str | None) -> list[int]:
    """A field selection as CUPTI wants it: the kind first, nothing twice. None means all."""
    if kind not in FAMILY_OF:
        raise UsageError(f"Records of kind {kind.name} have no selectable fields.")
    enum = FAMILY_OF[kind].fields
    fields = [fields] if isinstance(fields, str) else fields
    chosen = enum if fields is None else [member(enum, field) for field in fields]
    return list(dict.fromkeys([enum["KIND"], *chosen]))


def address(function: object) -> int:
    """The address of a native function, given as an integer or a ctypes function."""
    if isinstance(function, int):
        return function
    if isinstance(function, CFuncPtr):
        return ctypes.cast(function, ctypes.c_void_p).value or 0
    raise UsageError(
        f"Expected a native function (an address or a ctypes function), not {function!r}:"
        " Python code on CUPTI's threads can deadlock."
    )


def split_layout(words: Sequence[int]) -> Iterator[tuple[int, int, Sequence[int]]]:
    """(kind, record size, field words) for each kind in a layout. See `_native/decode/plan.pxd`."""
    at = 0
    while at < len(words):
        kind, size, count = words[at : at + 3]
        yield kind, size, words[at + 3 : at + 3 + 4 * count]
        at += 3 + 4 * count


def parse_layout(words: Sequence[int]) -> dict[int, RecordLayout]:
    """A layout's words as `RecordLayout`s by kind."""
    return {
        kind: RecordLayout(size, {f[i]: (f[i + 1], f[i + 2]) for i in range(0, len(f), 4)})
        for kind, size, f in split_layout(words)
    }
