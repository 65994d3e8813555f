"""Write records by hand, and decode them as a monitor would."""

from array import array

from cuda_monitor.cupti import ActivityKind
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.recording.replay import Capture


def pack(kind, rows):
    """A buffer and its layout. A row maps fields, by name or id, to bytes or 8-byte numbers."""
    kind = ActivityKind[kind.upper()]
    ids = FAMILY_OF[kind].fields
    data = b""
    for row in rows:
        record, fields = kind.to_bytes(4, "little"), [ids.KIND, 0, 4, 0]
        for name, value in row.items():
            raw = value if isinstance(value, bytes) else value.to_bytes(8, "little", signed=True)
            fields += [
                ids[name.upper()] if isinstance(name, str) else name,
                len(record),
                len(raw),
                0,
            ]
            record += raw
        data += record
    return data, array("I", [kind, len(record), len(fields) // 4, *fields])


def words(*numbers):
    return array("I", numbers).tobytes()


def decode(kinds, *buffers, pointers=None):
    return Capture("v2", 130401, "GPU", buffers, pointers or {}).decode(kinds)


def texts(tables, table, column="name_id"):
    return [tables.strings[i] for i in tables[table][column]]
