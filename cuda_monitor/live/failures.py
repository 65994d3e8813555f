"""Keeping the watch's own failures away from the program."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from cuda_monitor._support import warn

logger = logging.getLogger(__name__)


class FailureReporter:
    """Turns exceptions into warnings, and does not repeat itself."""

    def __init__(self) -> None:
        self._warned: set[tuple[str, type[Exception]]] = set()

    @contextmanager
    def catching(self, step: str) -> Iterator[None]:
        """Log an exception in the block, and warn if it is the first of its type in this step."""
        try:
            yield
        except Exception as error:
            logger.debug("%s failed.", step, exc_info=True)
            if (step, type(error)) not in self._warned:
                self._warned.add((step, type(error)))
                warn(f"{step} failed, and the program goes on: {type(error).__name__}: {error}")
