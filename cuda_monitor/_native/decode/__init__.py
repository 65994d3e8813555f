"""Turning buffers of records into rows."""
