"""A part: one Parquet file of a saved trace's table.

A part explains itself. Its metadata gives each column's field name and numpy format, and the
number behind each enum label, so that it reads the same whatever the reader's schema holds.
"""

from __future__ import annotations

import ctypes
import io
import json
import math
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuda_monitor.formats import files
from cuda_monitor.formats.libraries import HAS_PAGE_CHECKSUMS, pa, pq
from cuda_monitor.formats.tabular import arrow
from cuda_monitor.tables import Rows, StringsBuilder, schema

GROUP_ROWS = 1 << 17
"""Rows in a full row group: the unit of memory use, and of skipping by time."""
FULL_ROWS = 8 * GROUP_ROWS
"""A stream writes a batch in parts of at most so many rows, and never replaces one that is full."""

_GROUP_BYTES = 16 << 20
_LAYOUT_KEY = b"cuda_monitor"
_NAME = re.compile(r"part-(\d+)-(\d+)\.parquet")
_FORMAT = re.compile(r"[<|]?([iu][1248]|f[48])")
_RISING = {"start", "end", "timestamp", "correlation_id", "id", "grid_id"}
_WRITE_CHECKSUMS = {"write_page_checksum": True} if HAS_PAGE_CHECKSUMS else {}
_VERIFY_CHECKSUMS = {"page_checksum_verification": True} if HAS_PAGE_CHECKSUMS else {}


def name(first: int, last: int) -> str:
    """The name of the part that holds a table's batches `first` to `last`."""
    return f"part-{first:08d}-{last:08d}.parquet"


def batches(file_name: str) -> tuple[int, int] | None:
    """The first and last batch in the part of this name. None if it is not a part's name."""
    match = _NAME.fullmatch(file_name)
    return (int(match[1]), int(match[2])) if match else None


def current(file_names: Iterable[str]) -> list[str]:
    """The parts among these files, in order, without those that a merged part has replaced."""
    spans = [(span, file) for file in file_names if (span := batches(file))]
    result, covered = [], -1
    for (_, last), file in sorted(spans, key=lambda item: (item[0][0], -item[0][1])):
        if last > covered:
            result.append(file)
            covered = last
    return result


def encode(table: str, rows: Rows, strings: Sequence[str]) -> pa.Table:
    """The rows as a part stores them."""
    names = rows.dtype.names or ()
    layout: dict[str, dict[str, Any]] = {}
    for field, column in arrow.column_names(table, names).items():
        dtype = rows.dtype[field]
        layout[column] = {"field": field, "format": dtype.base.str}
        if dtype.shape:
            layout[column]["shape"] = dtype.shape
        if labels := schema.labels(table, field):
            layout[column]["labels"] = {text: value for value, text in labels.items()}
    metadata = {_LAYOUT_KEY: json.dumps({"columns": layout}, separators=(",", ":"))}
    return arrow.to_table(table, rows, strings).replace_schema_metadata(metadata)


class Field(NamedTuple):
    """How a stored column becomes a field of a record array."""

    column: str
    dtype: np.dtype[Any]
    labels: dict[str, int] | None

    def decode(self, array: pa.Array, strings: StringsBuilder) -> NDArray[Any]:
        """The field's values. Text that is not an enum's label is added to `strings`."""
        if pa.types.is_dictionary(array.type):
            texts = arrow.to_texts(array.dictionary)
            if (labels := self.labels) is None:
                numbers = strings.add_all(texts)
            else:
                named = [labels.get(text, text.removeprefix(arrow.UNNAMED)) for text in texts]
                numbers = np.array([int(number) for number in named], self.dtype)
            return numbers.take(arrow.to_numbers(array.indices))
        flat = array.flatten() if self.dtype.shape else array
        return arrow.to_numbers(flat).reshape(len(array), *self.dtype.shape)


def open_part(where: Path | bytes | io.RawIOBase) -> pq.ParquetFile:
    """A part at this path, with this content, or in this file."""
    source = pa.BufferReader(where) if isinstance(where, bytes) else where
    source = pa.OSFile(os.fsencode(source)) if isinstance(source, Path) else source
    file = pq.ParquetFile(source, pre_buffer=False, **_VERIFY_CHECKSUMS)
    # No column is written as nullable, so one that is means a damaged footer, which has no
    # checksum. Its pages would decode to wrong values without an error.
    if any(field.nullable for field in file.schema_arrow):
        raise ValueError("a column allows missing values")
    return file


def fields(file: pq.ParquetFile) -> dict[str, Field]:
    """The fields of a part's rows, by name."""
    stored, layout = file.schema_arrow, file.metadata.metadata[_LAYOUT_KEY]
    if stored.metadata[_LAYOUT_KEY] != layout:
        raise ValueError("the two copies of its layout differ")
    result = {}
    for column, entry in json.loads(layout)["columns"].items():
        shape = tuple(entry.get("shape", ()))
        size = stored.field(column).type.list_size if shape else 1
        if not _FORMAT.fullmatch(entry["format"]) or math.prod(shape) != size:
            raise ValueError(f"column {column} has the format {entry['format']!r} {shape}")
        dtype = np.dtype((entry["format"], shape))
        result[str(entry["field"])] = Field(column, dtype, entry.get("labels"))
    return result


class PartWriter:
    """Writes one part under a hidden name, which it keeps until it is whole."""

    def __init__(self, folder: Path, stored: pa.Schema) -> None:
        folder.mkdir(exist_ok=True)
        self.schema = stored
        self._draft = files.temporary(folder)
        self._waiting: list[pa.Table] = []
        self._waiting_rows = self._waiting_bytes = 0
        self._file = pa.OSFile(os.fsencode(self._draft), "wb")
        _writers.add(self)
        self._writer: pq.ParquetWriter | None = None

    @property
    def size(self) -> int:
        """Bytes written so far."""
        return int(self._file.tell())

    def add(self, table: pa.Table) -> None:
        """Append rows. Small tables wait in memory until they fill a row group."""
        self._waiting.append(table)
        self._waiting_rows += table.num_rows
        self._waiting_bytes += table.get_total_buffer_size()
        if self._waiting_rows >= GROUP_ROWS or self._waiting_bytes >= _GROUP_BYTES:
            self._flush()

    def finish(self, file_name: str, *, sync: bool = False) -> None:
        """Complete the part and give it its name. With `sync`, wait until it is on the disk."""
        self._flush()
        if self._writer is not None:
            self._writer.close()
        self._file.close()
        if sync:
            with self._draft.open("ab") as file:
                os.fsync(file.fileno())
        self._draft.replace(self._draft.with_name(file_name))

    def abandon(self) -> None:
        """Delete the part unless it is finished."""
        self._waiting.clear()
        for handle in (self._writer, self._file):
            with suppress(OSError, pa.ArrowException):
                if handle is not None:
                    handle.close()
        with suppress(OSError):
            self._draft.unlink()

    def _flush(self) -> None:
        if not self._waiting:
            return
        # Each batch has its own dictionary of texts. Unless they are unified, Parquet stores the
        # full text in every row.
        table = pa.concat_tables(self._waiting).unify_dictionaries()
        self._waiting.clear()
        self._waiting_rows = self._waiting_bytes = 0
        if self._writer is None:
            self._writer = _parquet_writer(self._file, self.schema)
        self._writer.write_table(table, row_group_size=2 * GROUP_ROWS)


def _parquet_writer(file: pa.NativeFile, stored: pa.Schema) -> pq.ParquetWriter:
    rising = [f.name for f in stored if f.name in _RISING and pa.types.is_integer(f.type)]
    return pq.ParquetWriter(
        file,
        stored,
        compression="zstd",
        use_dictionary=[f.name for f in stored if pa.types.is_dictionary(f.type)],
        column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
        dictionary_pagesize_limit=1 << 30,
        write_batch_size=8192,
        write_statistics=rising,
        **_WRITE_CHECKSUMS,
    )


_writers: weakref.WeakSet[PartWriter] = weakref.WeakSet()


def _leak_writers() -> None:
    """Keep a forked child from ever freeing the writers that it inherited.

    Freeing a Parquet writer closes it, which would append a footer to the parent's open file.
    """
    for part in _writers:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(part))


os.register_at_fork(after_in_child=_leak_writers)


def write(folder: Path, number: int, pieces: Iterator[pa.Table]) -> None:
    """Write the encoded pieces as the part that holds the batch `number`."""
    first = next(pieces)
    part = PartWriter(folder, first.schema)
    try:
        part.add(first)
        for piece in pieces:
            part.add(piece)
        part.finish(name(number, number))
    finally:
        part.abandon()


def content(pieces: Sequence[pa.Table]) -> pa.Buffer:
    """The bytes of a part that holds the encoded pieces, a row group each."""
    stream = pa.BufferOutputStream()
    with _parquet_writer(stream, pieces[0].schema) as writer:
        for piece in pieces:
            writer.write_table(piece, row_group_size=2 * GROUP_ROWS)
    return stream.getvalue()


def encode_groups(table: str, rows: Rows, strings: Sequence[str]) -> Iterator[pa.Table]:
    """`encode` of each row group."""
    return (encode(table, group, strings) for group in slices(rows, GROUP_ROWS))


def slices(rows: Rows, size: int) -> list[Rows]:
    """The rows in runs of `size`. No rows make one empty run."""
    return [rows[first : first + size] for first in range(0, max(len(rows), 1), size)]
