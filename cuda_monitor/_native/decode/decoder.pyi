from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import final

from cuda_monitor._native.buffers.memory import Budget

BUFFER_SLACK: int

@final
class Decoder:
    def __new__(cls, budget: Budget, known_kinds: Iterable[int]) -> Decoder: ...
    @property
    def budget(self) -> Budget: ...
    @property
    def follows_pointers(self) -> bool: ...
    def add_table(self, row_size: int, timed: bool) -> int: ...
    def add_kind(
        self,
        kind: int,
        table: int,
        columns: Sequence[tuple[int, str, int, int | None, int, int, int]],
        logged: bool = False,
    ) -> None: ...
    def name_calls(
        self,
        kind: int,
        field: int,
        names: Iterable[bytes | None],
        others: bool,
        logged: bool = False,
    ) -> None: ...
    def mute(self, kind: int, is_muted: bool, logged: bool = False) -> None: ...
    @property
    def has_dropped(self) -> bool: ...
    def replay(
        self,
        buffer: bytes,
        layout: array[int],
        pointers: Mapping[int, bytes] | None = None,
        logged: bool = False,
    ) -> None: ...
    def rewind(self) -> None: ...
    def take(
        self, now: int = 0
    ) -> tuple[list[tuple[memoryview, bool, set[int]]], list[bytes], int, int]: ...
