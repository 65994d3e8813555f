"""The always-on layer: rolling statistics, metrics, a flight recorder and hang reports."""

from cuda_monitor.live.watch import Watch

__all__ = ["Watch"]
