"""Cutting what was recorded into self-contained batches."""
