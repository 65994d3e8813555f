"""pyarrow, with a clear error where it will not import."""

from cuda_monitor._errors import UnavailableError

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise UnavailableError(
        f"Saved traces, CSV and data frames need pyarrow, which does not import ({error})."
        " Run `pip install -U pyarrow`, or with numpy 1, `pip install 'pyarrow<26'`."
    ) from error

__all__ = ["HAS_PAGE_CHECKSUMS", "pa", "pq"]

HAS_PAGE_CHECKSUMS = int(pa.__version__.partition(".")[0]) >= 15
"""Older releases, which some frameworks pin, can neither write nor verify Parquet's checksums."""
