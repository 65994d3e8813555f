"""Arrow tables, data frames and CSV."""

import csv
import gzip
import sys

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor import formats
from cuda_monitor.formats.tabular.frames import to_arrow, to_pandas
from cuda_monitor.formats.tabular.to_csv import defuse
from cuda_monitor.tables import Strings, Tables, schema
from tests.formats import samples
from tests.synthetic import T0


def exported(tables, path, kind="kernels"):
    formats.export(tables, path, kind=kind, overwrite=True)
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_names_and_enums_are_categories():
    tables = samples.training_step()
    frame = to_pandas(tables, "kernels")
    assert frame["name"].tolist() == samples.names(tables)
    assert set(frame["name"].cat.categories) == set(samples.names(tables))
    assert frame["start"].tolist() == tables["kernels"]["start"].tolist()
    frame.loc[0, "start"] = 0
    assert tables["kernels"]["start"][0] > 0
    assert to_pandas(tables, "memcpy")["src_kind"].cat.categories.tolist() == ["pageable"]


def test_unnamed_enum_values_and_repeated_strings():
    rows = np.zeros(2, schema.dtype("api_calls"))
    rows["name_id"], rows["kind"] = [1, 2], 200
    frame = to_pandas(Tables({"api_calls": rows}, Strings(["", "a", "a"])), "api_calls")
    assert frame[["name", "kind"]].to_numpy().tolist() == [["a", "unnamed_200"]] * 2


@pytest.mark.parametrize("count", [0, 2])
def test_every_table_converts(tmp_path, count):
    for table in schema.NAMES:
        rows = np.zeros(count, schema.dtype(table, schema.columns(table)))
        tables = Tables({table: rows})
        to_arrow(tables, table).validate(full=True)
        assert to_pandas(tables, table).shape == (count, len(rows.dtype))
        assert len(exported(tables, tmp_path / "t.csv", table)) == count
        assert (tmp_path / "t.csv").stat().st_size


def test_missing_pandas_and_unknown_kinds_get_hints(monkeypatch):
    with pytest.raises(cm.Error, match="Did you mean"):
        to_arrow(Tables(), "kernles")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(cm.UnavailableError, match="pip install pandas"):
        to_pandas(Tables(), "kernels")


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_csv_keeps_hostile_names_as_text(tmp_path, name):
    tables, names = samples.hostile()
    expected = [f"'{name}" if name.startswith("=") else name for name in names]
    assert [row["name"] for row in exported(tables, tmp_path / name)] == expected


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", " \n=1"])
def test_formulas_are_defused(text):
    assert defuse(text) == f"'{text}"


def test_csv_has_exact_times_and_keeps_incomplete_rows_apart(tmp_path):
    path = tmp_path / "t.csv"
    times = [
        (int(r["start"]) - T0, int(r["end"]) - T0) for r in exported(samples.overlapping(), path)
    ]
    assert times == [(0, 10), (8, 20)]
    tables = samples.with_incomplete()
    assert [row["name"] for row in exported(tables, path)] == ["whole"]
    assert len(exported(tables, path, "incomplete_kernels")) == 3
