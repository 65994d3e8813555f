"""Record arrays as Arrow tables, with text in place of string ids and enum values.

Arrays cross as buffers, because pyarrow's converters would import pandas into the host program.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuda_monitor.formats.libraries import pa
from cuda_monitor.tables import Rows, schema

UNNAMED = "unnamed_"
"""With its number after it, the label of an enum value that has no name."""


def column_names(table: str, names: Sequence[str]) -> dict[str, str]:
    """Each field's name as a column: `name_id` holds the text itself there, so it is `name`."""
    ids = schema.string_columns(table, names)
    short = {name: name.removesuffix("_id") if name in ids else name for name in names}
    return {name: name if column in names else column for name, column in short.items()}


def to_table(table: str, rows: Rows, strings: Sequence[str]) -> pa.Table:
    """The rows of `table`, with names and enums as dictionaries of the values in use."""
    names = rows.dtype.names or ()
    ids = schema.string_columns(table, names)
    arrays = []
    for name in names:
        values = np.ascontiguousarray(rows[name])
        if name in ids:
            used, codes = distinct(values)
            arrays.append(_categories(codes, [strings[index] for index in used]))
        elif labels := schema.labels(table, name):
            used, codes = distinct(values)
            arrays.append(_categories(codes, [label(labels, value) for value in used]))
        else:
            arrays.append(number_array(values))
    columns = column_names(table, names).values()
    fields = [pa.field(c, a.type, nullable=False) for c, a in zip(columns, arrays, strict=True)]
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def label(labels: Mapping[int, str], value: int) -> str:
    """The text for an enum's value."""
    return labels.get(value) or f"{UNNAMED}{value}"


def distinct(values: NDArray[Any]) -> tuple[list[int], NDArray[np.int32]]:
    """The distinct integers in `values`, ascending, and each element's position among them."""
    # When the values are small, a table with a slot for each is quicker than sorting them.
    if len(values) and values.min() >= 0 and (top := int(values.max())) < 4 * len(values) + 256:
        seen = np.zeros(top + 1, np.bool_)
        seen[values] = True
        position_of_value = np.cumsum(seen, dtype=np.int32) - 1
        return np.flatnonzero(seen).tolist(), position_of_value.take(values)
    used, codes = np.unique(values, return_inverse=True)
    return used.tolist(), codes.astype(np.int32)


def number_array(values: NDArray[Any]) -> pa.Array:
    """A contiguous column as an Arrow array that shares its memory. Sub-arrays become lists."""
    buffers = [None, pa.py_buffer(values.reshape(-1))]
    flat = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, buffers)
    if values.ndim == 1:
        return flat
    return pa.FixedSizeListArray.from_arrays(flat, int(np.prod(values.shape[1:])))


def to_numbers(array: pa.Array) -> NDArray[Any]:
    """The reverse of `number_array`, for a flat array with no missing values."""
    dtype = np.dtype(str(array.type).replace("float", "float32"))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def text_array(texts: Sequence[str]) -> pa.Array:
    """The texts as an Arrow array."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)]).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def to_texts(array: pa.Array) -> list[str]:
    """The reverse of `text_array`."""
    if not pa.types.is_string(array.type):
        raise TypeError(f"expected text, not {array.type}")
    return list(array.to_pylist())


def _categories(codes: NDArray[np.int32], texts: Sequence[str]) -> pa.Array:
    # Two ids can stand for the same text, and pandas refuses repeated categories.
    unique = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    if len(unique) < len(texts):
        codes = np.array([unique[text] for text in texts], np.int32).take(codes)
    return pa.DictionaryArray.from_arrays(number_array(codes), text_array(list(unique)), safe=False)
