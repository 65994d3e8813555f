"""Made-up selections, layouts and buffers, checked against the reference.

Every choice comes from `pick(low, high)`, so a seeded generator and a fuzzer can both drive it.
Low picks give sound input.
"""

from array import array
from itertools import chain

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.decode.decoder import BUFFER_SLACK, Decoder
from tests.native import reference
from tests.native.reference import Calls, Column, Field, Table

KINDS = (1, 2, 10, 127, 0, 60, 128, 0x8000000A)
KNOWN = KINDS[:5]
WIDTHS = (8, 4, 1, 2, 3, 16, 20, 40)
ODD_WORDS = (0, 1, 3, 4, 127, 128, 1 << 20, (1 << 20) + 1, 1 << 30, (1 << 31) - 1, (1 << 32) - 1)
READS = ("copy", "signed", "copy", "part", "pointee", "words")
POINTERS = {
    1: b"kernel",
    2: b"kernel",
    3: b"",
    4: b"cut\0short",
    5: bytes(range(1, 256)),
    **{address: b"name %d" % address for address in range(6, 48)},
}
PLENTY = 1 << 30


class Case:
    def __init__(self, pick):
        self.pick = pick
        self.limit = pick(0, 4000) if self.rarely() else PLENTY
        # One sort of text only: a made-up address could be that of a call's name.
        self.reads = (*READS, *[self.choose(reference.TEXT_READS)] * 2)
        self.tables = {kind: self.table() for kind in KINDS[: pick(1, 3)]}
        self.buffers = []
        for _ in range(pick(1, 3)):
            if not self.buffers or pick(0, 1):
                layouts = {kind: self.layout(kind) for kind in KINDS if not self.rarely()}
            self.buffers.append((self.buffer(layouts), self.words(layouts)))

    def choose(self, options):
        return options[self.pick(0, len(options) - 1)]

    def rarely(self):
        return self.pick(0, 11) == 11

    def table(self):
        columns, end = [], 0
        for field in range(1, self.pick(1, 7) + 1):
            read = self.choose(self.reads)
            size = 4 if read in reference.TEXT_READS else self.choose(WIDTHS)
            indirect = read in ("part", "pointee", "words")
            guarded = read in ("words", "noted_name") or (indirect and self.pick(0, 1))
            guard = 8 if guarded else None
            skip = self.pick(0, 8) * indirect
            columns.append(Column(field, read, skip, guard, self.pick(0, 2), end, size))
            end += size + self.choose((0, 0, 1, 19))
        timed = [column.size for column in columns[:2]] == [8, 8] and columns[1].offset == 8
        table = Table(columns, end, timed)
        if "call_name" in self.reads and self.pick(0, 2):
            names = [self.choose((b"cuA", b"cuB", b"", None)) for _ in range(self.pick(0, 8))]
            table.calls = Calls(self.pick(1, 8), names, bool(self.pick(0, 1)))
        return table

    def layout(self, kind):
        """Fields that mostly suit the kind's columns, in any order and with any gaps."""
        sizes = {}
        for column in self.tables[kind].columns if kind in self.tables else ():
            if column.read in reference.POINTER_READS:
                sizes[column.field] = 8
            elif column.read in ("copy", "signed") and self.pick(0, 2) == 2:
                sizes[column.field] = self.choose(WIDTHS)
            else:
                sizes[column.field] = column.skip + column.size
        order = [*sizes.items(), (8, 4), (99, 8)] if sizes else []
        fields, end = [], 4
        while order:
            field, size = order.pop(self.pick(0, len(order) - 1))
            if not self.rarely():
                half = self.pick(1, 2) if self.rarely() else 0
                fields.append(Field(field, end, size, half))
            end += size + self.choose((0, 0, 0, 4))
        return end, fields

    def words(self, layouts):
        words = array("I")
        for kind, (stride, fields) in layouts.items():
            words.extend((kind, stride, len(fields), *chain(*fields)))
        while words and self.pick(0, 3) == 3:
            odd = self.choose(ODD_WORDS) if self.pick(0, 1) else self.pick(0, 64)
            words[self.pick(0, len(words) - 1)] = odd
        return words[: self.pick(0, len(words))] if self.rarely() else words

    def buffer(self, layouts):
        data = bytearray()
        for _ in range(self.pick(0, 8)):
            kind = self.choose(KINDS if self.rarely() else KINDS[:3])
            stride, fields = layouts.get(kind, (8, []))
            for _ in range(self.pick(1, 3)):
                record = bytearray(kind.to_bytes(4, "little").ljust(stride, b"\xaa"))
                for field in fields:
                    record[field.offset : field.offset + field.size] = self.value(field.size)
                data += record
        return bytes(data[: self.pick(0, len(data))] if self.rarely() else data)

    def value(self, size):
        style = self.pick(0, 5)
        if style == 5:
            return bytes(self.pick(0, 255) for _ in range(size))
        value = -self.pick(1, 128) if style == 4 else self.pick(0, 48 if style == 3 else 5)
        return value.to_bytes(size, "little", signed=True)

    def decoder(self):
        decoder = Decoder(Budget(self.limit), KNOWN)
        for kind, table in self.tables.items():
            decoder.add_kind(kind, decoder.add_table(table.row_size, table.timed), table.columns)
            if table.calls:
                decoder.name_calls(kind, *table.calls)
        return decoder

    def check(self):
        """Decode natively and by the reference, and compare. Returns (rows, dropped, unknown)."""
        decoder, expected_unknown = self.decoder(), 0
        for data, words in self.buffers:
            decoder.replay(data + b"\xee" * BUFFER_SLACK, words, POINTERS)
            expected_unknown += reference.decode(self.tables, KNOWN, data, words, POINTERS)
        assert decoder.budget.used <= self.limit
        blocks, strings, dropped, unknown = decoder.take()
        assert decoder.budget.used == 0
        assert len(set(strings)) == len(strings)
        delivered = wanted = 0
        for table, (memory, tidy, absent) in zip(self.tables.values(), blocks, strict=True):
            data, size = bytes(memory), table.row_size
            rows = [data[at : at + size] for at in range(0, len(data), size)]
            expected = iter([packed(table, values, strings) for values in table.rows])
            assert all(row in expected for row in rows), "the rows are not the records, in order"
            assert absent == table.absent
            assert tidy == (table.timed and is_tidy(rows))
            delivered, wanted = delivered + len(rows), wanted + len(table.rows)
        assert delivered + dropped + unknown == wanted + expected_unknown
        assert dropped or unknown == expected_unknown
        assert not dropped or self.limit != PLENTY
        return delivered, dropped, unknown


def packed(table, values, strings):
    """A row's bytes, with zeros between its columns. None if one of its strings is missing."""
    row = bytearray(table.row_size)
    for column, value in zip(table.columns, values, strict=True):
        if column.read in reference.TEXT_READS:
            if value not in strings:
                return None
            value = strings.index(value).to_bytes(4, "little")
        row[column.offset : column.offset + len(value)] = value
    return row


def is_tidy(rows):
    spans = [tuple(array("q", row[:16])) for row in rows]
    starts = [start for start, _ in spans]
    return starts == sorted(starts) and all(0 < start <= end for start, end in spans)
