"""Exports for timeline viewers."""
