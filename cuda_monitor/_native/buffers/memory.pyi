from typing import final

@final
class Budget:
    def __init__(self, limit: int, spill_folder: str | None = None) -> None: ...
    @property
    def limit(self) -> int: ...
    @property
    def used(self) -> int: ...

@final
class BlockOwner:
    @property
    def spill_file(self) -> tuple[int, int] | None: ...
