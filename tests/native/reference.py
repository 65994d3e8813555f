"""What the decoder must do, in plain Python: one record and one column at a time."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAX_KINDS = 128
UNFINISHED = 1 << 31
LARGEST_STRIDE = 1 << 20
# With no launch noted, as here, a "noted_name" is a string that needs its guard.
STRING_READS = ("string", "noted_name")
POINTER_READS = (*STRING_READS, "pointee", "words")
TEXT_READS = (*STRING_READS, "call_name")


class Column(NamedTuple):
    field: int
    read: str
    skip: int
    guard: int | None
    guard_value: int
    offset: int
    size: int


class Field(NamedTuple):
    id: int
    offset: int
    size: int
    half: int = 0

    def of(self, record):
        return record[self.offset : self.offset + self.size]


class Calls(NamedTuple):
    field: int
    names: list[bytes | None]
    others: bool


@dataclass
class Table:
    """The rows wanted of one kind, and what has come of them."""

    columns: list[Column]
    row_size: int
    timed: bool = False
    calls: Calls | None = None
    rows: list[list[bytes]] = field(default_factory=list)
    absent: set[int] = field(default_factory=set)


class Unreadable(Exception):
    """The record's value does not fit its column."""


def number(data):
    return int.from_bytes(data[:4], "little")


def parse(words):
    """(kind, stride, fields) for each whole and plausible entry of a layout."""
    at = 0
    while at + 3 <= len(words):
        kind, stride, count = words[at : at + 3]
        first, at = at + 3, at + 3 + 4 * count
        if at <= len(words) and kind < MAX_KINDS and 4 <= stride <= LARGEST_STRIDE:
            yield kind, stride, [Field(*words[i : i + 4]) for i in range(first, at, 4)]


def find(fields, wanted):
    return next((each for each in fields if each.id == wanted and each.size), None)


def locate(column, fields):
    """The column's field and guard. The field is None if the layout lacks either."""
    guard = find(fields, column.guard)
    return (find(fields, column.field) if guard or column.guard is None else None), guard


def suits(column, source, guard):
    if guard and guard.size < 4:
        return False
    if column.read == "part":
        return column.skip + column.size <= source.size
    if column.read == "call_name":
        return source.size == 4
    return column.read not in POINTER_READS or source.size == 8


def is_readable(table, stride, fields):
    if any(each.offset + each.size > stride for each in fields):
        return False
    located = [(column, *locate(column, fields)) for column in table.columns]
    table.absent |= {column.offset for column, source, _ in located if source is None}
    return all(suits(column, source, guard) for column, source, guard in located if source)


def read_number(column, source, raw):
    if source.half:
        return bytes([raw[0] & 15 if source.half == 1 else raw[0] >> 4])
    signed = column.read == "signed"
    value = int.from_bytes(raw, "little", signed=signed)
    try:
        return value.to_bytes(column.size, "little", signed=signed)
    except OverflowError:
        raise Unreadable from None


def read(table, column, fields, record, pointers):
    """A column's value: its text, or its bytes less any zeros that pad them."""
    source, guard = locate(column, fields)
    if source is None:
        return b""
    raw, size = source.of(record), column.size
    if column.read in ("copy", "signed"):
        return read_number(column, source, raw)
    if column.read == "call_name":
        names = table.calls.names if table.calls else []
        return (names[number(raw)] if number(raw) < len(names) else None) or b""
    if column.read in POINTER_READS:
        raw = pointers.get(int.from_bytes(raw, "little"), b"")
    if column.read in STRING_READS:
        return raw.partition(b"\0")[0]
    if column.read == "words":
        size = min(size, 4 * number(guard.of(record)))
    elif guard and number(guard.of(record)) != column.guard_value:
        return b""
    return raw[column.skip : column.skip + size] if column.skip + size <= len(raw) else b""


def is_wanted(calls, fields, record):
    gate = calls and find(fields, calls.field)
    if not gate or gate.size < 4:
        return True
    call = number(gate.of(record))
    return calls.names[call] is not None if call < len(calls.names) else calls.others


def decode(tables, known, data, words, pointers):
    """Add a buffer's rows to `tables`, which are by kind. Returns the count of unknown records."""
    layouts = {
        kind: (stride, fields, kind in tables and is_readable(tables[kind], stride, fields))
        for kind, stride, fields in parse(words)
    }
    unknown = 0
    while data:
        kind, is_unfinished = number(data) & ~UNFINISHED, number(data) & UNFINISHED
        if kind not in layouts or len(data) < layouts[kind][0]:
            return unknown + 1
        stride, fields, readable = layouts[kind]
        record, data = data[:stride], data[stride:]
        readable = readable and not is_unfinished
        table = tables.get(kind)
        if not readable:
            unknown += table is not None or kind not in known
        elif is_wanted(table.calls, fields, record):
            try:
                table.rows.append([read(table, c, fields, record, pointers) for c in table.columns])
            except Unreadable:
                unknown += 1
    return unknown
