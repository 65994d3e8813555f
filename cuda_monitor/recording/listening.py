"""`listen`: learning where graphs and compiled code come from, before anything is recorded."""

from __future__ import annotations

from cuda_monitor.recording.instruments import nvtx
from cuda_monitor.recording.interrupts import run_uninterrupted
from cuda_monitor.recording.session import inherited, session


def listen(on: bool = True) -> None:
    """Note the lines, modules and scopes of the graphs that are captured or compiled from now on.

    Call it early in a program that starts a monitor only later. It costs each launch a fraction of
    a microsecond. A monitor listens by itself while it records.

    Args:
        on: False stops listening. What has been learnt is kept.

    Raises:
        UnavailableError: There is no GPU driver.

    Example:
        cm.listen()
        with torch.cuda.graph(graph):
            model(batch)
        with cm.Monitor() as monitor:
            graph.replay()
    """
    if on:
        inherited.wait_for_agent()
        nvtx.route_to_cupti()
    run_uninterrupted(lambda: session.current().listen(on))
