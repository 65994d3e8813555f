"""Writing a trace in the format that a path's suffix asks for."""

from __future__ import annotations

from collections.abc import Callable

from cuda_monitor._errors import UsageError
from cuda_monitor.formats import files
from cuda_monitor.tables import Tables

SUFFIXES = (".pftrace", ".json", ".json.gz", ".csv", ".csv.gz", ".html", ".zip")


def save(tables: Tables, path: files.PathLike, *, overwrite: bool = False) -> None:
    """Save to a folder, or to one file if `path` ends in `.zip`."""
    from cuda_monitor.formats.saved import saving

    path = files.as_path(path)
    suffix = _suffix(path.name)
    if suffix == ".zip":
        saving.save_zip(tables, path, overwrite)
    elif suffix is None or path.is_dir():
        saving.save_folder(tables, path, overwrite)
    else:
        raise UsageError(f"A saved trace is a folder or a .zip. To write {suffix}, use export().")


def export(
    tables: Tables,
    path: files.PathLike,
    *,
    kind: str = "kernels",
    overwrite: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Write one file. `kind` is the table for CSV; `progress` gets rows done and their total."""
    path = files.as_path(path)
    progress = progress or (lambda done, total: None)
    suffix = _suffix(path.name)
    if kind != "kernels" and suffix not in (".csv", ".csv.gz", None):
        raise UsageError(f"A kind picks the table of a CSV file. A {suffix} file holds them all.")
    match suffix:
        case ".pftrace":
            from cuda_monitor.formats.timeline import to_pftrace

            with files.new_stream(path, overwrite) as file:
                to_pftrace.write(tables, file, progress)
        case ".json" | ".json.gz":
            from cuda_monitor.formats.timeline import to_json

            with files.new_stream(path, overwrite) as file:
                to_json.write(tables, file, progress)
        case ".csv" | ".csv.gz":
            from cuda_monitor.formats.tabular import to_csv

            with files.new_stream(path, overwrite) as file:
                to_csv.write(tables, kind, file, progress)
        case ".html":
            from cuda_monitor.formats.tabular import to_html

            with files.new_file(path, overwrite) as draft:
                to_html.write(tables, draft)
        case ".zip":
            save(tables, path, overwrite=overwrite)
        case _:
            raise UsageError(
                f"Cannot tell a format from the name {path.name!r}."
                f" End it in one of {', '.join(SUFFIXES)}."
            )


def _suffix(name: str) -> str | None:
    return next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), None)
