"""How much is read for the pieces of a saved trace, and that reading less changes no answer."""

import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cuda_monitor import formats
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.launch_order import launch_times
from cuda_monitor.analysis.pieces import LAUNCHED_WORK, seams
from cuda_monitor.formats.libraries import pq
from cuda_monitor.formats.saved import parts, piece_runs, pieces, reading, storage
from cuda_monitor.formats.saved.survey import Survey
from tests.cli.support import MS, US
from tests.synthetic import T0
from tests.synthetic_origins import OriginBuilder

KERNELS, PIECE_KERNELS, GROUP_KERNELS = 400, 10, 40


@pytest.fixture
def cut(tmp_path, monkeypatch):
    """Makes a trace with a kernel each millisecond, and gives it in memory and in pieces."""
    monkeypatch.setattr(parts, "GROUP_ROWS", GROUP_KERNELS)

    def make(without_call=()):
        b = OriginBuilder()
        for n in range(KERNELS):
            launch = {} if n in without_call else {"launch": n * MS + US}
            b.kernel(f"kernel_{n % 3}", n * MS + 100 * US, n * MS + 200 * US, **launch)
        formats.save(tables := b.tables(), tmp_path / "trace")
        cuts = [T0 + n * MS for n in range(PIECE_KERNELS, KERNELS, PIECE_KERNELS)]
        with storage.open_storage(tmp_path / "trace") as stored:
            return tables, pieces.SavedPieces(Survey.of(stored), cuts)

    return make


@pytest.fixture
def decoded(monkeypatch):
    """Counts how often the correlation ids of each row group are decoded."""
    counts, read = Counter(), pq.ParquetFile.read_row_group

    def counting(file, number, columns, **options):
        if "correlation_id" in columns:
            counts[tuple(file.schema_arrow.names), number] += 1
        return read(file, number, columns, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counting)
    return counts


def starts(piece):
    return piece.tables["kernels"]["start"]


def launched(piece):
    return launch_times(piece.tables, piece.tables["kernels"])[0]


@pytest.mark.parametrize(("room", "times"), [(1 << 20, 1), (0, GROUP_KERNELS // PIECE_KERNELS)])
def test_a_row_group_is_decoded_once_if_there_is_room(cut, decoded, monkeypatch, room, times):
    monkeypatch.setattr(reading, "CACHE_BYTES", room)
    tables, trace = cut()
    found = np.concatenate(list(trace.map(starts, {"kernels": None})))
    assert np.array_equal(found, tables["kernels"]["start"])
    assert set(decoded.values()) == {times}


def test_answers_that_turn_large_end_their_runs_and_stay_in_order(cut, monkeypatch):
    monkeypatch.setattr(piece_runs, "RUN_BYTES", 10_000)
    runs, answer = [], piece_runs._pickled_answers

    def noting(run, ask):
        found = answer(run, ask)
        runs.append((len(run), [len(pickle.loads(each)[0][1]) > 0 for each in found]))
        return found

    def ask(piece):
        return starts(piece), bytes(20_000 * (piece.start >= T0 + 150 * MS))

    monkeypatch.setattr(piece_runs, "_pickled_answers", noting)
    tables, trace = cut()
    with ThreadPoolExecutor(2) as executor:
        trace.crew = pieces.Crew(executor, 2)
        found = np.concatenate([own for own, _ in trace.map(ask, {"kernels": None})])
    assert np.array_equal(found, tables["kernels"]["start"])
    assert any(asked > len(are_large) for asked, are_large in runs)
    assert max(sum(are_large) for _, are_large in runs) == 1


@pytest.mark.parametrize(("without_call", "first"), [((), 53), ((53, 54), 50)])
def test_a_piece_is_cut_short_unless_its_first_work_would_lack_a_call(cut, without_call, first):
    tables, trace = cut(without_call)
    during = Intervals(np.array([T0 + 53 * MS]), np.array([T0 + 57 * MS]))
    (found,) = trace.map(launched, LAUNCHED_WORK, during)
    assert np.array_equal(found, launch_times(tables, tables["kernels"])[0][first:57])


@pytest.mark.parametrize("without_call", [(), (0,), (205,), (200, 201, 310)], ids=str)
def test_noting_the_edges_gives_the_launch_times_of_the_whole(cut, without_call):
    tables, trace = cut(without_call)
    (expected,) = launch_times(tables, tables["kernels"])
    first = list(seams.map_noting_edges(trace, launched, LAUNCHED_WORK))
    later = list(trace.map(launched, LAUNCHED_WORK))
    assert np.array_equal(np.concatenate(first), expected)
    assert np.array_equal(np.concatenate(later), expected)


def test_edges_that_were_noted_get_no_pass_of_their_own(cut, decoded):
    _, trace = cut()
    list(seams.map_noting_edges(trace, launched, LAUNCHED_WORK))
    one_pass = decoded.copy()
    list(trace.map(launched, LAUNCHED_WORK))
    assert decoded == one_pass + one_pass
