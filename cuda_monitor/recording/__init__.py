"""Recording: monitors, scopes, and the CUPTI session that they share."""

from cuda_monitor._native.host.clock import now_ns
from cuda_monitor._native.host.scopes import open_scopes

__all__ = ["now_ns", "open_scopes"]
