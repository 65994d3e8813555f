"""Tables' names, dtypes and labels."""

import numpy as np
import pytest

from cuda_monitor import Error
from cuda_monitor.cupti import MemcpyKind
from cuda_monitor.tables import schema


@pytest.mark.parametrize("table", schema.NAMES)
def test_every_table_is_plain_aligned_data_with_its_times_first(table):
    columns = schema.columns(table)
    dtype = schema.dtype(table, columns)
    assert set(dtype.names) == set(columns) >= set(schema.usual_columns(table))
    assert not dtype.hasobject
    assert schema.dtype(table, reversed(list(columns))) == dtype
    assert schema.dtype(schema.INCOMPLETE + table) == schema.dtype(table)
    assert sum(dtype[name].itemsize for name in columns) > dtype.itemsize - dtype.alignment
    if {"start", "end"} <= columns.keys():
        assert dtype.names[:2] == ("start", "end")
    for name, column in columns.items():
        if column.meaning == "time":
            assert dtype[name] == np.int64
        elif column.meaning == "string":
            assert dtype[name] == np.uint32 and name.endswith("_id")
        elif column.meaning:
            assert schema.labels(table, name)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("kernels", "kernels"),
        ("CONCURRENT_KERNEL", "kernels"),
        ("memcpy2", "memcpys"),
        ("driver", "api_calls"),
        ("memory2", "memory"),
        ("incomplete_kernel", "incomplete_kernels"),
    ],
)
def test_a_kind_names_its_table(name, table):
    assert schema.canonical(name) == table


def test_labels_and_codes_are_inverse():
    assert schema.code("memcpys", "copy_kind", "htod") == MemcpyKind.HTOD
    assert schema.labels("memcpys", "copy_kind")[MemcpyKind.DTOH] == "dtoh"
    assert schema.code("ranges", "source", "nvtx") == schema.SOURCE_NVTX
    assert schema.labels("memcpys", "bytes") is None
    assert schema.labels("memcpys", "nothing") is None


@pytest.mark.parametrize(
    ("function", "arguments", "hint"),
    [
        (schema.canonical, ["kernals"], "Did you mean 'kernels'"),
        (schema.canonical, [3], "Choose from: api_calls"),
        (schema.dtype, ["kernels", ["strat"]], "Did you mean 'start'"),
        (schema.code, ["memcpys", "copy_kind", "htodd"], "Did you mean 'htod'"),
    ],
)
def test_a_wrong_name_gets_a_hint(function, arguments, hint):
    with pytest.raises(Error, match=hint):
        function(*arguments)


def test_a_table_from_a_newer_version_has_no_known_columns():
    assert schema.string_columns("future", ["name_id"]) == []
    assert schema.string_columns("ranges", ["id", "name_id", "future_id"]) == ["name_id"]


def test_tables_are_ordered_by_start_or_else_by_timestamp():
    assert schema.time_column(["timestamp", "start"]) == "start"
    assert schema.time_column(["timestamp"]) == "timestamp"
    assert schema.time_column(["end"]) is None
