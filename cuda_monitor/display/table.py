"""`Table`: a structured array that shows as a table."""

from __future__ import annotations

from typing import Any

import numpy as np


class Table(np.recarray[Any, np.dtype[Any]]):
    """A record array that shows as a table in a terminal and in a notebook."""

    def _is_tabular(self) -> bool:
        # numpy keeps the subclass through reshapes and views, which are no longer tables.
        return self.ndim == 1 and self.dtype.names is not None

    def __repr__(self) -> str:
        from cuda_monitor.display import text

        return text.render(np.asarray(self)) if self._is_tabular() else repr(np.asarray(self))

    __str__ = __repr__

    def _repr_html_(self) -> str | None:
        from cuda_monitor.display import html

        return html.fragment(html.table(np.asarray(self))) if self._is_tabular() else None
