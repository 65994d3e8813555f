from collections.abc import Sequence
from pathlib import Path

from cuda_monitor._native.decode.decoder import Decoder
from cuda_monitor._native.host.scopes import ScopeLog

WRITE_LAST_RECORDS: int

def begin(
    source: Decoder,
    scopes: ScopeLog,
    signs_of_use: Sequence[bool],
    folder: bytes,
    began: int,
    interval: float,
    description: tuple[bytes, bytes],
) -> None: ...
def commit(
    renames: Sequence[tuple[Path, Path]],
    until: int,
    description: tuple[bytes, bytes],
    open_ranges: bytes,
) -> bool: ...
def set_compilations(encoded: bytes) -> None: ...
def end(keeps_unsaved: bool) -> None: ...
