"""Building and joining tables, with their strings and health."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuda_monitor import Error
from cuda_monitor.tables import (
    Device,
    Health,
    Info,
    Strings,
    StringsBuilder,
    Tables,
    concat,
    schema,
)

NAMED_SPANS = st.lists(st.tuples(st.integers(-1, 6), st.integers(-1, 6), st.sampled_from("abc")))


def rows_of(table, **columns):
    rows = np.zeros(len(next(iter(columns.values()))), schema.dtype(table, columns))
    for name, values in columns.items():
        rows[name] = values
    return rows


def build(spans):
    strings = StringsBuilder()
    starts, ends, names = zip(*spans, strict=True) if spans else ((), (), ())
    rows = rows_of("kernels", start=starts, end=ends, name_id=strings.add_all(names))
    return Tables.build({"kernels": rows}, strings.build())


def spans_of(tables, table):
    rows = tables[table][["start", "end", "name_id"]].tolist()
    return [(start, end, tables.strings[name]) for start, end, name in rows]


@given(NAMED_SPANS)
def test_build_sorts_stably_and_sets_invalid_times_aside(spans):
    tables = build(spans)
    valid = [span for span in spans if 0 < span[0] <= span[1]]
    assert spans_of(tables, "kernels") == sorted(valid, key=lambda span: span[0])
    assert spans_of(tables, "incomplete_kernels") == [span for span in spans if span not in valid]
    assert tables.health == Health(incomplete=len(spans) - len(valid))


@given(st.lists(NAMED_SPANS, min_size=1, max_size=4))
def test_concat_equals_building_all_at_once_and_changes_no_part(batches):
    parts = [build(spans) for spans in batches]
    before = [part["kernels"].tobytes() for part in parts]
    joined, whole = concat(parts), build([span for spans in batches for span in spans])
    assert spans_of(joined, "kernels") == spans_of(whole, "kernels")
    assert sorted(spans_of(joined, "incomplete_kernels")) == sorted(
        spans_of(whole, "incomplete_kernels")
    )
    assert joined.health == whole.health
    assert [part["kernels"].tobytes() for part in parts] == before


def test_concat_keeps_the_columns_that_the_parts_with_rows_share():
    parts = [
        rows_of("kernels", start=[1], end=[2], grid_x=[3]),
        rows_of("kernels", start=[]),
        rows_of("kernels", start=[4], end=[5], block_x=[6]),
    ]
    joined = concat([Tables({"kernels": rows}) for rows in parts])
    assert joined["kernels"].tolist() == [(1, 2), (4, 5)]


def test_concat_keeps_the_latest_context_that_no_part_owns():
    def ranges(ends):
        return {
            "ranges": rows_of("ranges", start=list(ends), end=list(ends.values()), id=list(ends))
        }

    joined = concat(
        [Tables(context=ranges({1: 10, 2: 10})), Tables(ranges({2: 15}), context=ranges({1: 20}))]
    )
    assert joined["ranges"].tolist() == [(2, 15, 2)]
    assert joined.with_context("ranges").tolist() == [(1, 20, 1), (2, 15, 2)]


def test_concat_merges_info():
    first = Info(start=1, end=2, devices=(Device(0),), thread_names={1: "a"}, finished=False)
    second = Info(start=2, end=9, devices=(Device(0), Device(1)), worker_threads=frozenset([2]))
    merged = concat([Tables(info=first), Tables(info=second)]).info
    assert merged == replace(second, start=1, thread_names={1: "a"}, finished=False)


def test_an_absent_table_is_empty_with_its_usual_dtype():
    assert Tables()["memcpy"].dtype == schema.dtype("memcpys")
    assert len(Tables()["memcpy"]) == 0


def test_errors_say_what_is_missing():
    with pytest.raises(Error, match="Plotting needs the kernels columns grid_x, which"):
        build([(1, 2, "a")]).require("kernels", ["start", "grid_x"], "Plotting")
    with pytest.raises(Error, match="at least one trace"):
        concat([])


def test_strings_are_distinct_valid_unicode():
    builder = StringsBuilder()
    assert builder.add_all(["a", "", "é", "a", "\udcff", "\\udcff"]).tolist() == [1, 0, 2, 1, 3, 3]
    assert (builder.find("é"), builder.find("b")) == (2, None)
    assert builder.build().take(np.array([3, 0, 1])).tolist() == ["\\udcff", "", "a"]
    assert Strings() == ("",)


def test_health_adds_up_and_says_each_note_once():
    total = Health(1000, 2, notes=("late",)) + Health(1, 0, 3, ("late", "cut"))
    assert str(total) == "1,001 dropped; 2 incomplete; 3 unknown; late; cut"
    assert str(Health()) == "nothing lost"
    assert Health().ok
    assert not any(h.ok for h in (Health(1), Health(0, 1), Health(0, 0, 1), Health(notes=("a",))))
