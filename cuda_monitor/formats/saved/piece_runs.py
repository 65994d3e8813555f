"""Answering for runs of consecutive pieces, so that the row groups they share are decoded once."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from itertools import chain, islice, pairwise
from typing import TypeAlias

from cuda_monitor.analysis.pieces import Answer, Piece
from cuda_monitor.formats.libraries import pa
from cuda_monitor.formats.saved.piece_reading import PieceRequest
from cuda_monitor.formats.saved.reading import ColumnCache
from cuda_monitor.formats.saved.survey import Damage
from cuda_monitor.tables.memo import remembering

RUN_BYTES = 16 << 20
"""A worker ends its run once the answers take this much, since they all wait in memory."""
_MOST_PIECES = 12

_Run: TypeAlias = tuple[list[PieceRequest], Future[list[bytes]]]


def answers_in_turn(
    requests: Iterable[PieceRequest], ask: Callable[[Piece], Answer]
) -> Iterator[tuple[Answer, Damage]]:
    """Read each piece in this thread, and ask it a question."""
    cache = ColumnCache()
    for request, following in pairwise(chain(requests, [None])):
        assert request is not None
        yield _answer(request, ask, cache, following)


def answers_of_workers(
    executor: Executor,
    workers: int,
    requests: Iterator[PieceRequest],
    count: int,
    ask: Callable[[Piece], Answer],
) -> Iterator[tuple[Answer, Damage]]:
    """The same answers. Workers get only a little ahead, so that these do not pile up in memory.

    Runs are short at first, as the caller may want only a few answers, and again at the end, so
    that the workers finish together.
    """

    def submit(run: list[PieceRequest]) -> _Run:
        answer = _last_pickled_answers if count <= 2 * workers else _pickled_answers
        return run, executor.submit(answer, run, ask)

    waiting: deque[_Run] = deque()
    length = 1
    try:
        while count or waiting:
            while count and len(waiting) <= workers:
                run = list(islice(requests, min(length, -(-count // (2 * workers)))))
                waiting.append(submit(run))
                count -= len(run)
            run, answers = waiting[0][0], waiting[0][1].result()
            waiting.popleft()
            if rest := run[len(answers) :]:
                waiting.appendleft(submit(rest))
            fitting = RUN_BYTES // max(map(len, answers))
            length = max(min(2 * length, fitting, _MOST_PIECES), 1)
            while answers:
                yield pickle.loads(answers.pop(0))
        _release_free_memory()
    finally:
        for _, future in waiting:
            future.cancel()


def _pickled_answers(run: Sequence[PieceRequest], ask: Callable[[Piece], object]) -> list[bytes]:
    """The answers of the first pieces, and of all unless they pass `RUN_BYTES`."""
    found = []
    for answer in answers_in_turn(run, ask):
        found.append(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
        del answer
        if sum(map(len, found)) > RUN_BYTES:
            break
    return found


def _last_pickled_answers(
    run: Sequence[PieceRequest], ask: Callable[[Piece], object]
) -> list[bytes]:
    """The worker may be idle after these, while the caller needs memory for all the answers."""
    found = _pickled_answers(run, ask)
    _release_free_memory()
    return found


def _release_free_memory() -> None:
    """Arrow's system pool is the C allocator, which numpy uses too."""
    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
        pool.release_unused()


def _answer(
    request: PieceRequest,
    ask: Callable[[Piece], Answer],
    cache: ColumnCache,
    following: PieceRequest | None,
) -> tuple[Answer, Damage]:
    cache.expect(following.groups if following else ())
    piece, damage = request.read(cache)
    cache.drop_unexpected()
    with remembering():
        return ask(piece), damage
