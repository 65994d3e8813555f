"""pyarrow, with a clear error where it will not import."""

from cuda_monitor._errors import UnavailableError

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise UnavailableError(
        f"Saved traces, CSV and data frames need pyarrow, which does not import ({error})."
        " Run `pip install pyarrow`, or with numpy 1, `pip install 'pyarrow<26'`."
    ) from error

__all__ = ["pa", "pq"]
