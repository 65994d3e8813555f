"""`Draft`: a batch that is being put together."""

from __future__ import annotations

from dataclasses import dataclass, field

from cuda_monitor.recording.batches import spill
from cuda_monitor.tables import Health, Info, Rows, Strings, StringsBuilder, Tables, schema
from cuda_monitor.tables.container import in_time_order, join
from cuda_monitor.tables.info import Reservation


@dataclass
class Draft:
    """The decoder begins it, and each instrument then adds to it or changes it."""

    arrays: dict[str, Rows] = field(default_factory=dict)
    """The batch's own tables, each in time order. Add rows with `add`."""
    strings: StringsBuilder = field(default_factory=StringsBuilder)
    health: Health = field(default_factory=Health)
    """All but the count of incomplete rows, which is made at the end."""
    logged: dict[str, Rows] = field(default_factory=dict)
    """The tables of the call log, which do not become part of the batch."""
    still_open: dict[str, list[Rows]] = field(default_factory=dict)
    """Ranges that have not closed, as if they did now. They go into the batch's context."""
    context: dict[str, Rows] = field(default_factory=dict)
    """Rows that explain the batch's own."""
    node_labels: Rows | None = None
    """Read it through `replayed_nodes.labels`."""
    reservations: dict[int, tuple[Reservation, ...]] = field(default_factory=dict)
    """By device, since the recording began."""
    now: int = 0
    has_v2_records: bool = False
    is_last: bool = False
    is_more_coming: bool = False
    """Whether CUPTI still holds records of work that has been launched."""

    def add(self, table: str, rows: Rows, *, is_tidy: bool = False) -> None:
        """Add rows to a table. Unless `is_tidy`, they are sorted and their times are checked."""
        if is_tidy or not len(rows):
            parts = {table: rows}
        elif spill.is_mapped(rows) and (rows.dtype.names or ())[:2] == ("start", "end"):
            valid, invalid = spill.tidy_in_place(table, rows)
            parts = {table: valid}
            if len(invalid):
                parts[schema.INCOMPLETE + table] = invalid
        else:
            parts = dict(Tables.build({table: rows}, Strings()).arrays)
        for name, part in parts.items():
            earlier = self.arrays.get(name)
            if earlier is None or (len(part) and not len(earlier)):
                self.arrays[name] = part
            elif len(part):
                self.arrays[name] = in_time_order(join(name, [earlier, part]))

    def note(self, problem: str) -> None:
        """Have the batch's `health` say this."""
        self.health += Health(notes=(problem,))

    def note_missing_detail(self, problem: str | None) -> None:
        """Have the batch's `health` say what its rows do not tell, if anything."""
        if problem:
            self.health += Health(missing_details=(problem,))

    def tables(self, info: Info | None = None) -> Tables:
        """The finished batch."""
        incomplete = [
            rows for name, rows in self.arrays.items() if name.startswith(schema.INCOMPLETE)
        ]
        health = self.health + Health(incomplete=sum(map(len, incomplete)))
        context = {table: rows for table, rows in self.context.items() if len(rows)}
        return Tables(self.arrays, self.strings.build(), health, info or Info(), context)
