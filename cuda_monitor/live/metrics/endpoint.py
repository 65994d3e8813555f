"""Offering a watch's metrics: in a registry, over HTTP, and in a folder that processes share."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cuda_monitor._errors import UsageError
from cuda_monitor._support import import_optional
from cuda_monitor.live.stats.statistics import Statistics

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

logger = logging.getLogger(__name__)

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


class WatchStatus(NamedTuple):
    """The state of the monitor itself."""

    memory: Mapping[str, int]
    stalled_seconds: float
    hangs: int
    dumps: Mapping[str, int]


@contextmanager
def publish(
    statistics: Statistics,
    status: Callable[[], WatchStatus | None],
    registry: CollectorRegistry | None,
    host: str,
    port: int | None,
) -> Iterator[str | None]:
    """Offer the metrics in each place that was asked for. Gives the URL, if they are served.

    The places are `registry`, `port`, and the folder in which the processes of a program share
    their metrics, if the environment names one.
    """
    # The client still honours the variable's older, lower-case name.
    folder = os.environ.get(_FOLDER_VARIABLE, os.environ.get(_FOLDER_VARIABLE.lower()))
    if folder and not find_spec("prometheus_client"):
        logger.debug("%s is set, but prometheus-client is not installed.", _FOLDER_VARIABLE)
        folder = None
    if registry is None and port is None and not folder:
        yield None
        return
    client = import_optional("prometheus_client", "prometheus-client", "Offering metrics")
    from cuda_monitor.live.metrics.families import WatchMetrics
    from cuda_monitor.live.metrics.server import serving

    if registry is None:
        registry = client.CollectorRegistry()
    elif not isinstance(registry, client.CollectorRegistry):
        raise UsageError(f"registry must be a prometheus_client registry, not {registry!r}.")
    collector = WatchMetrics(statistics, status, registry if folder else None)
    try:
        registry.register(collector)
    except ValueError as error:
        raise UsageError("Another watch is in this registry: stop it first.") from error
    with ExitStack() as cleanup:
        cleanup.callback(registry.unregister, collector)
        if folder:
            from cuda_monitor.live.metrics.multiprocess import writing_files

            path = Path(folder).absolute()
            cleanup.enter_context(writing_files(path, collector.families, statistics.max_series))
        yield None if port is None else cleanup.enter_context(serving(registry, host, port))
