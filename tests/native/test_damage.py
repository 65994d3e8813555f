"""Buffers that are cut short, or hold what this version does not know."""

from array import array

import pytest

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.decode.decoder import Decoder
from cuda_monitor.tables import Health
from tests.native.records import decode, pack, words

SPANS = [(1, 2), (3, 4), (5, 6)]
TIMES = {"kernels": ["start", "end"]}


def kernels(spans=SPANS, extra=None):
    rows = [{**(extra or {}), "start": start, "end": end} for start, end in spans]
    return pack("concurrent_kernel", rows)


def test_a_buffer_cut_anywhere_keeps_its_whole_records_and_counts_the_rest():
    data, layout = kernels()
    stride = len(data) // len(SPANS)
    for size in range(len(data) + 1):
        tables = decode(TIMES, (data[:size], layout))
        assert tables["kernels"].tolist() == SPANS[: size // stride]
        assert tables.health == Health(unknown=size % stride != 0)


def test_a_layout_cut_anywhere_is_not_used():
    data, layout = kernels()
    for size in range(len(layout)):
        tables = decode(TIMES, (data, layout[:size]))
        assert (len(tables["kernels"]), tables.health.unknown) == (0, 1)


def test_an_unknown_kind_with_a_layout_is_stepped_over():
    data, layout = kernels()
    tables = decode(TIMES, (words(120, 0, 120, 0) + data, layout + array("I", [120, 8, 0])))
    assert tables["kernels"].tolist() == SPANS
    assert tables.health == Health(unknown=2)


@pytest.mark.parametrize("kind", [0, 120, 128, 0xFFFFFFFF])
def test_a_kind_without_a_layout_ends_its_own_buffer_only(kind):
    data, layout = kernels(SPANS[:1])
    tables = decode(TIMES, (data + words(kind) + data, layout), kernels(SPANS[1:]))
    assert tables["kernels"].tolist() == SPANS
    assert tables.health == Health(unknown=1)


def test_a_record_that_was_returned_unfinished_costs_no_other():
    data, layout = kernels(SPANS[:1])
    unfinished = words(0x8000000A) + data[4:]
    tables = decode(TIMES, (data + unfinished + kernels(SPANS[1:])[0], layout))
    assert (tables["kernels"].tolist(), tables.health) == (SPANS, Health(unknown=1))


def test_a_known_kind_that_was_not_selected_is_no_loss():
    copy, copy_layout = pack("memcpy", [{"bytes": 1}])
    data, layout = kernels()
    tables = decode(TIMES, (copy + data, layout + copy_layout))
    assert tables["kernels"].tolist() == SPANS
    assert tables.health.ok


def test_a_field_from_a_newer_cupti_is_ignored():
    tables = decode(TIMES, kernels(extra={999: b"\xff" * 13}))
    assert tables["kernels"].tolist() == SPANS
    assert tables.health.ok


def test_the_layout_may_change_between_buffers():
    tables = decode(TIMES, kernels(SPANS[:1]), kernels(SPANS[1:], {"grid_x": 9}))
    assert tables["kernels"].tolist() == SPANS


def test_a_missing_field_is_left_out_and_noted_only_if_it_was_named():
    usual = decode("gpu", kernels())
    assert usual["kernels"].dtype.names == ("start", "end")
    assert usual.health.ok
    named = decode({"kernels": ["start", "end", "grid_x"]}, kernels())
    assert named["kernels"].dtype.names == ("start", "end")
    assert "grid_x" in named.health.notes[0]


def test_a_field_that_lies_outside_its_record_makes_the_kind_unreadable():
    data, layout = kernels()
    layout[-3] += 1
    tables = decode(TIMES, (data, layout))
    assert (len(tables["kernels"]), tables.health.unknown) == (0, 3)


def test_records_without_valid_times_are_set_aside_and_the_rest_sorted():
    invalid = [(0, 0), (7, 0), (9, 8)]
    tables = decode(TIMES, kernels([*invalid, *reversed(SPANS)]))
    assert tables["kernels"].tolist() == SPANS
    assert tables["incomplete_kernels"].tolist() == invalid
    assert tables.health == Health(incomplete=3)


@pytest.mark.parametrize(
    ("kind", "table", "column"),
    [
        (128, 0, (1, "copy", 0, None, 0, 0, 8)),
        (1, 1, (1, "copy", 0, None, 0, 0, 8)),
        (1, 0, (1, "copy", 0, None, 0, 1, 8)),
        (1, 0, (1, "string", 0, None, 0, 6, 2)),
        (1, 0, (1, "words", 0, None, 0, 0, 8)),
    ],
)
def test_a_set_up_that_could_write_out_of_bounds_is_refused(kind, table, column):
    decoder = Decoder(Budget(1 << 20), [])
    decoder.add_table(8, False)
    with pytest.raises(ValueError):
        decoder.add_kind(kind, table, [column])
