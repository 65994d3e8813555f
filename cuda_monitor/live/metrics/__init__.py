"""The statistics as Prometheus metrics. Only `endpoint` imports without prometheus-client."""
