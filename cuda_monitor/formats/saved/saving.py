"""Writing a whole trace at once, as a folder or a zip."""

from __future__ import annotations

import io
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cuda_monitor._errors import TraceFormatError
from cuda_monitor.analysis.pieces import Pieces
from cuda_monitor.formats import files
from cuda_monitor.formats.libraries import pa
from cuda_monitor.formats.saved import manifest, parts, storage, targets
from cuda_monitor.formats.saved.manifest import Manifest
from cuda_monitor.formats.saved.pieces import SavedPieces
from cuda_monitor.formats.saved.reading import GroupReader
from cuda_monitor.formats.saved.survey import StoredTable
from cuda_monitor.formats.tabular import arrow
from cuda_monitor.tables import Tables


def save_folder(tables: Tables, path: Path, overwrite: bool) -> None:
    """Save a whole trace. An old one is deleted only once the new one is written."""
    claim = targets.claim_folder(path, overwrite)
    draft = files.temporary(path)
    try:
        with files.creating(path):
            draft.mkdir()
        with files.reporting_a_full_disk(path):
            _write_trace(tables, draft)
            claim.check()
            targets.remove_parts(path, keep=draft)
            _move_files(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        claim.release()
        claim.remove_created_folders()


def _move_files(draft: Path, path: Path) -> None:
    """Only rename, which needs no room on the disk: the old trace is gone by now."""
    # The manifest goes first. If the process dies here, it tells which rows are missing.
    (draft / manifest.NAME).replace(path / manifest.NAME)
    for folder in list(draft.iterdir()):
        if (path / folder.name).exists():  # It holds files of the user's.
            for file in list(folder.iterdir()):
                file.replace(path / folder.name / file.name)
        else:
            folder.rename(path / folder.name)


def save_zip(trace: Pieces, path: Path, overwrite: bool) -> None:
    """Save a whole trace as one zip file."""
    if overwrite and path.is_file() and path.stat().st_size:
        try:
            with storage.ZipStorage(path) as old:
                old.manifest()
        except TraceFormatError:
            raise targets.not_a_trace(path) from None
    with (
        files.new_file(path, overwrite) as draft,
        tempfile.TemporaryDirectory(prefix=files.TEMPORARY, dir=draft.parent) as scratch,
        zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive,
    ):
        folder = Path(scratch)
        if not isinstance(trace, SavedPieces):
            _write_trace(trace.gather(), folder)
        elif trace.survey.joint_context:
            _write_joined(trace, folder)
        else:
            _copy_parts(trace, archive)
            return
        for file in [folder / manifest.NAME, *sorted(folder.glob("*/*"))]:
            archive.write(file, file.relative_to(folder))
            file.unlink()


def _copy_parts(trace: SavedPieces, archive: zipfile.ZipFile) -> None:
    """The parts go as they are, so one that is damaged is found to be so in the copy too."""
    survey = trace.survey
    names = list(dict.fromkeys(group.part for table in survey.tables for group in table.groups))
    names += [] if survey.is_streamed else [f"{manifest.STRINGS}/{parts.name(0, 0)}"]
    archive.writestr(manifest.NAME, survey.manifest.encode())
    with storage.open_storage(trace.path) as stored:
        for done, name in enumerate(names, 1):
            content = trace.held.get(name) or stored.get(name)
            found = io.BytesIO(content) if isinstance(content, bytes) else content
            source = found.open("rb") if isinstance(found, Path) else found
            with source, archive.open(name, "w", force_zip64=True) as copy:
                shutil.copyfileobj(source, copy, 1 << 20)
            trace.crew.progress(done, len(names))


def _write_joined(trace: SavedPieces, folder: Path) -> None:
    """The traces' ids and columns can differ, so their rows are written anew, a group at a time."""
    survey, counts = trace.survey, Counter[str]()
    total = sum(group.rows for table in survey.tables for group in table.groups)

    def encoded(table: StoredTable, name: str) -> Iterator[pa.Table]:
        for first in range(max(len(table.groups), 1)):
            reader = GroupReader(stored, survey.damage, trace.held)
            rows = reader.rows(table.groups[first : first + 1], table.dtype)
            counts[name] += len(rows)
            trace.crew.progress(counts.total(), total)
            yield parts.encode(table.name, rows, reader.finish([(table.name, rows)]))

    with storage.open_storage(trace.path) as stored:
        for table in survey.tables:
            name = manifest.context_folder(table.name) if table.is_context else table.name
            parts.write(folder / name, 0, encoded(table, name))
    for table_name, rows in survey.joint_context.items():
        name = manifest.context_folder(table_name)
        number = 1 if name in counts else 0
        parts.write(folder / name, number, parts.encode_groups(table_name, rows, ()))
        counts[name] += len(rows)
    outline = trace.outline
    (folder / manifest.NAME).write_bytes(Manifest(outline.info, outline.health, counts).encode())


def _write_trace(tables: Tables, folder: Path) -> None:
    counts = {}
    places = {table: (table, rows) for table, rows in tables.arrays.items()}
    places |= {manifest.context_folder(t): (t, rows) for t, rows in tables.context.items()}
    for name, (table, rows) in places.items():
        counts[name] = len(rows)
        for number, piece in enumerate(parts.slices(rows, 64 * parts.GROUP_ROWS)):
            parts.write(folder / name, number, parts.encode_groups(table, piece, tables.strings))
    column = pa.field("text", pa.string(), nullable=False)
    texts = pa.Table.from_arrays([arrow.text_array(tables.strings)], schema=pa.schema([column]))
    parts.write(folder / manifest.STRINGS, 0, iter([texts]))
    (folder / manifest.NAME).write_bytes(Manifest(tables.info, tables.health, counts).encode())
