from typing_extensions import disjoint_base

from cuda_monitor.formats.timeline._encoder import Encoder
from cuda_monitor.formats.timeline.events import EventTimeline

@disjoint_base
class PerfettoEncoder(Encoder):
    def __init__(self, timeline: EventTimeline, sequence: int) -> None: ...
