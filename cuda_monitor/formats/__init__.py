"""Files: saved traces, torch.profiler's JSON, timelines and CSV.

Importing this package imports neither pyarrow nor msgspec.
"""

from cuda_monitor.formats.exporting import export, save
from cuda_monitor.formats.loading import load, read_info
from cuda_monitor.formats.locating import find_traces, identify

__all__ = ["export", "find_traces", "identify", "load", "read_info", "save"]
