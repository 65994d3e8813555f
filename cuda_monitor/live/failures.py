"""Keeping the watch's own failures away from the program."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from cuda_monitor._support import warn


class Guard:
    """`with guard(step):` turns a failure into a warning, the first time that the step fails."""

    def __init__(self) -> None:
        self._failed: set[str] = set()

    @contextmanager
    def __call__(self, step: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if step not in self._failed:
                self._failed.add(step)
                warn(f"{step} failed, and the program goes on: {type(error).__name__}: {error}")
