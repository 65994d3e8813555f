"""Recording: monitors, scopes, and the CUPTI session that they share."""

from cuda_monitor._native.host.scopes import open_scopes

__all__ = ["open_scopes"]
