"""One table as an Arrow table or a pandas data frame."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cuda_monitor._support import import_optional
from cuda_monitor.tables import Tables, schema

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


def table_name(tables: Tables, kind: str) -> str:
    """The table that `kind` means. A loaded trace can hold tables that the schema lacks."""
    return kind if kind in tables.arrays else schema.canonical(kind)


def to_arrow(tables: Tables, kind: str) -> pa.Table:
    """The table, with names and enums as dictionary columns."""
    from cuda_monitor.formats.tabular import arrow

    table = table_name(tables, kind)
    return arrow.to_table(table, tables[table], tables.strings)


def to_pandas(tables: Tables, kind: str) -> pd.DataFrame:
    """The table, with names and enums as categories."""
    import_optional("pandas", "pandas", "to_pandas()")
    return to_arrow(tables, kind).to_pandas()
