"""Every kind and field, and the irregular ones in particular."""

import ctypes
import random
from array import array

import pytest

from cuda_monitor._native import abi
from cuda_monitor.cupti import ActivityKind, OverheadKind, _calls
from cuda_monitor.cupti._records import FAMILIES
from cuda_monitor.tables import schema
from tests.native.records import decode, pack, texts, words
from tests.standin.build import field_types

KINDS = [(kind, family) for family in FAMILIES for kind in family.kinds]


@pytest.mark.parametrize(("kind", "family"), KINDS, ids=[kind.name for kind, _ in KINDS])
def test_every_field_comes_back_from_a_shuffled_layout(kind, family):
    rng = random.Random(kind)
    sizes = {field: size for field, (size, _) in field_types(family).items() if field}
    order = rng.sample(sorted(sizes), len(sizes))
    rows = [{int(field): rng.randbytes(sizes[field]) for field in order} for _ in range(3)]
    pointers = {}
    for number, row in enumerate(rows, 1):
        for name, recipe in family.columns.items():
            if name in ("start", "end", "timestamp"):
                row[recipe.field] = (number + 10 * (name == "end")).to_bytes(8, "little")
            elif recipe.read == "string":
                pointers[int.from_bytes(row[recipe.field], "little")] = f"{name} {number}".encode()

    tables = decode({kind: "all"}, pack(kind.name, rows), pointers=pointers)

    found = tables[family.table]
    assert tables.health.ok
    assert {recipe.field for recipe in family.columns.values()} == set(family.fields)
    assert set(found.dtype.names) == set(family.columns)
    assert found["kind"].tolist() == [kind] * 3
    for name, recipe in family.columns.items():
        if recipe.read == "string":
            assert texts(tables, family.table, name) == [f"{name} {n}" for n in (1, 2, 3)]
        elif recipe.read in ("copy", "signed") and name != "kind":
            assert found[name].tobytes() == b"".join(row[recipe.field] for row in rows), name
        elif recipe.read in ("pointee", "words", "window_bytes"):
            assert not found[name].any(), f"{name} shows a raw pointer"


def test_a_uuid_is_sixteen_bytes():
    uuid = bytes(range(16))
    found = decode({"device": "uuid"}, pack("device", [{"uuid": uuid}]))["device"]
    assert found["uuid"].tolist() == [list(uuid)]


def test_environment_readings_are_only_in_rows_of_their_kind():
    readings = {"speed": (1980, 2619, 5, 16, 4), "temperature": (61,), "power": (350, 700)}
    readings["cooling"] = (40,)
    rows = [
        {
            "environment_kind": words(schema.code("environment", "environment_kind", label)),
            "environment_kind_data": words(*values).ljust(20, b"\xff"),
        }
        for label, values in readings.items()
    ]
    expected = {
        "sm_clock": [1980, 0, 0, 0],
        "memory_clock": [2619, 0, 0, 0],
        "pcie_link_gen": [5, 0, 0, 0],
        "pcie_link_width": [16, 0, 0, 0],
        "clocks_throttle_reasons": [4, 0, 0, 0],
        "gpu_temperature": [0, 61, 0, 0],
        "power": [0, 0, 350, 0],
        "power_limit": [0, 0, 700, 0],
        "fan_speed": [0, 0, 0, 40],
    }
    found = decode({"environment": list(expected)}, pack("environment", rows))["environment"]
    assert {name: found[name].tolist() for name in expected} == expected


def test_overhead_data_is_followed_only_where_its_kind_has_any():
    kinds = (OverheadKind.COMMAND_BUFFER_FULL, OverheadKind.DRIVER_COMPILER)
    rows = [{"overhead_kind": words(kind), "overhead_data": 77} for kind in kinds]
    tables = decode(
        {"overhead": "overhead_data"}, pack("overhead", rows), pointers={77: words(5, 6, 7)}
    )
    assert tables["overhead"]["overhead_data"].tolist() == [[5, 6, 7], [0, 0, 0]]


def test_port_lists_are_as_long_as_their_count_and_no_longer_than_their_column():
    rows = [{"physical_nvlink_count": words(count), "port_dev0": 77} for count in (0, 2, 1000)]
    pointers = {77: words(*range(1, 1001))}
    tables = decode({"nvlink": "port_dev0"}, pack("nvlink", rows), pointers=pointers)
    none, two, many = tables["nvlink"]["port_dev0"].tolist()
    assert not any(none)
    assert two == [1, 2] + [0] * (len(two) - 2)
    assert many == list(range(1, len(many) + 1))


def test_the_access_policy_window_becomes_its_size():
    window = bytes(abi.WINDOW_BYTES_OFFSET) + array("Q", [4096]).tobytes()
    rows = [{"access_policy_window": 77}, {"access_policy_window": 0}]
    tables = decode(
        {"kernels": "access_policy_window"}, pack("concurrent_kernel", rows), pointers={77: window}
    )
    assert tables["kernels"]["access_policy_window"].tolist() == [4096, 0]


def test_calls_are_named_and_filtered():
    functions = ["cudaLaunchKernel", "cudaGetDevice", "cudaEventRecord"]
    numbers = [_calls.numbers(ActivityKind.RUNTIME, name)[-1] for name in functions]
    buffer = pack("runtime", [{"cbid": words(number)} for number in (*numbers, 100_000)])
    assert texts(decode("default", buffer), "api_calls") == ["cudaLaunchKernel"]
    everything = decode("api_calls", buffer)
    assert texts(everything, "api_calls") == ["cudaLaunchKernel", "cudaEventRecord", ""]
    assert everything["api_calls"]["cbid"][-1] == 100_000


def test_other_widths_are_converted_and_a_value_that_does_not_fit_is_counted():
    rows = [
        {"grid_x": bytes(ctypes.c_int16(-2)), "device_id": device, "stream_id": b"\xff"}
        for device in (3, 1 << 40)
    ]
    tables = decode({"kernels": list(rows[0])}, pack("concurrent_kernel", rows))
    assert tables["kernels"][["grid_x", "device_id", "stream_id"]].tolist() == [(-2, 3, 255)]
    assert tables.health.unknown == 1
