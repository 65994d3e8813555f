"""Derive the tables and their columns from the `*FieldIds` enums and the classic structs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from codegen.model import Declaration, Model

# Where the headers' names do not follow the pattern: by the prefix of a family's field ids.
_KINDS = {
    "API": ("RUNTIME", "DRIVER"),
    "KERNEL": ("CONCURRENT_KERNEL", "KERNEL"),
    "MEMORY": ("MEMORY2",),
    "UVM_COUNTER": ("UNIFIED_MEMORY_COUNTER",),
}
_TABLES = {
    "API": "api_calls",
    "KERNEL": "kernels",
    "MEMCPY": "memcpys",
    "MEMCPY2": "memcpys",
    "MEMSET": "memsets",
    "UVM_COUNTER": "unified_memory_counter",
}
_STRUCTS = {"API": "API", "MEMCPY2": "MemcpyPtoP", "UVM_COUNTER": "UnifiedMemoryCounter"}
_MEMBERS = {
    "CACHE_CONFIG_EXECUTED": "cacheConfig.both",
    "CACHE_CONFIG_REQUESTED": "cacheConfig.both",
    "LOCAL_MEMORY_TOTAL": "localMemoryTotal_v2",
    "PROCESS_ID": "objectId.pt.processId",
    "THREAD_ID": "objectId.pt.threadId",
}
_NIBBLES = ("CACHE_CONFIG_REQUESTED", "CACHE_CONFIG_EXECUTED")

# Integer fields that hold an enum's values, and fields that hold times.
_ENUM_FIELDS = {
    "COPY_KIND": "CUpti_ActivityMemcpyKind",
    "DST_KIND": "CUpti_ActivityMemoryKind",
    "LAUNCH_TYPE": "CUpti_ActivityLaunchType",
    "MEMORY_KIND": "CUpti_ActivityMemoryKind",
    "SRC_KIND": "CUpti_ActivityMemoryKind",
}
_TIMES = {"START", "END", "TIMESTAMP", "COMPLETED", "QUEUED", "SUBMITTED", "DEVICE_TIMESTAMP"}
_BIT_MASKS = {"CUpti_ActivityFlag", "CUpti_EnvironmentClocksThrottleReason"}


@dataclass(frozen=True)
class GeneratedColumn:
    """A column, and how the decoder fills it. `_native/decode/plan.pxd` explains the last four."""

    name: str
    format: str
    meaning: str
    field: str
    read: str = "copy"
    skip: int = 0
    guard: str = ""
    guard_value: int = 0


@dataclass(frozen=True)
class Family:
    """The kinds that share one `*FieldIds` enum."""

    enum: str
    table: str
    kinds: tuple[str, ...]
    fields: dict[str, int]
    columns: tuple[GeneratedColumn, ...]
    classic: dict[str, list[tuple[int, str, int]]]
    """For each classic struct: a field's id, its member, and which half of a byte (0: all)."""


def families(model: Model) -> list[Family]:
    """Every family whose kinds the headers name."""
    kinds = model.short_names("CUpti_ActivityKind")
    found = []
    for enum, members in model.enums.items():
        if match := re.fullmatch(r"CUpti_Activity(\w+)FieldIds", enum):
            prefix = next(iter(members)).partition("_FIELD_")[0]
            if all(kind in kinds for kind in _KINDS.get(prefix, (prefix,))):
                found.append(_family(model, enum, prefix, _STRUCTS.get(prefix, match[1])))
    return found


def tables(found: list[Family]) -> dict[str, dict[str, GeneratedColumn]]:
    """Each table's columns: those of all its families."""
    result: dict[str, dict[str, GeneratedColumn]] = {}
    for family in found:
        for column in family.columns:
            result.setdefault(family.table, {}).setdefault(column.name, column)
    return result


def _family(model: Model, enum: str, prefix: str, stem: str) -> Family:
    fields = model.short_names(enum)
    # A field of an unknown type keeps its id, and gets no column.
    types = {
        name: declared
        for name in fields
        if (declared := model.value_types.get(f"{prefix}_FIELD_{name}"))
    }
    versions = {
        int(match[1] or 1): name
        for name in model.aggregates
        if (match := re.fullmatch(rf"CUpti_Activity{stem}(\d*)", name))
    }
    structs = {name: dict(model.members(name)) for _, name in sorted(versions.items())}
    newest = structs[versions[max(versions)]] if versions else {}
    for name, declared in types.items():
        if declared.type == "union":
            types[name] = newest[declared.name]
    columns = [column for name in types for column in _columns(model, name, types[name])]
    classic = {
        struct: [
            (fields[name], path, _NIBBLES.index(name) + 1 if name in _NIBBLES else 0)
            for name in types
            if (path := _member(name, types[name], members))
        ]
        for struct, members in structs.items()
    }
    table = _TABLES.get(prefix, prefix.lower())
    return Family(enum, table, _KINDS.get(prefix, (prefix,)), fields, tuple(columns), classic)


def _member(field: str, declared: Declaration, members: dict[str, Declaration]) -> str | None:
    """The member of a classic struct that holds a field. The comment's name can be wrong."""
    by_spelling = {path.lower(): path for path in members}
    for path in (
        _MEMBERS.get(field),
        by_spelling.get(field.replace("_", "").lower()),
        declared.name,
    ):
        if path in members:
            member = members[path]
            same_shape = (member.pointers, member.length) == (declared.pointers, declared.length)
            return path if same_shape else None
    return None


def _columns(model: Model, field: str, declared: Declaration) -> Iterator[GeneratedColumn]:
    name = field.lower()
    if declared.pointers:
        yield from _pointer_columns(model, field, declared)
    elif field in _TIMES:
        yield GeneratedColumn(name, "<i8", "time", field)
    elif scalar := model.scalar_format(declared.type):
        enum = _ENUM_FIELDS.get(field, declared.type)
        meaning = enum if enum in model.enums and enum not in _BIT_MASKS else ""
        shape = f"({declared.length},)" if declared.length else ""
        yield GeneratedColumn(
            name, shape + scalar, meaning, field, "signed" if "i" in scalar else "copy"
        )
    else:
        size = model.size(declared)
        opaque = {4: "<u4", 8: "<u8"}.get(size, f"({size},)u1")
        yield GeneratedColumn(name, opaque, "", field)
    if field == "CBID":
        yield GeneratedColumn("name_id", "<u4", "string", field, "call_name")
    if field == "ENVIRONMENT_KIND_DATA":
        yield from _environment_columns(model, field, declared)


def _pointer_columns(model: Model, field: str, declared: Declaration) -> Iterator[GeneratedColumn]:
    """What a pointer leads to. A pointer that is not understood gets no column."""
    name = field.lower()
    if declared.type == "char":
        yield GeneratedColumn(f"{name}_id", "<u4", "string", field, "string")
    elif field == "ACCESS_POLICY_WINDOW":
        yield GeneratedColumn(name, "<u8", "", field, "window_bytes")
    elif field == "OVERHEAD_DATA":
        words = len(model.aggregates["CUpti_ActivityOverheadCommandBufferFullData"].members)
        full = model.short_names("CUpti_ActivityOverheadKind")["COMMAND_BUFFER_FULL"]
        yield GeneratedColumn(
            name, f"({words},)<u4", "", field, "pointee", 0, "OVERHEAD_KIND", full
        )
    elif field.startswith("PORT_DEV"):
        ports = dict(model.members("CUpti_ActivityNvLink4"))[declared.name].length
        yield GeneratedColumn(
            name, f"({ports},)<u4", "", field, "words", 0, "PHYSICAL_NVLINK_COUNT"
        )


def _environment_columns(model: Model, field: str, union: Declaration) -> Iterator[GeneratedColumn]:
    """A column for each reading in the union, filled only in rows of its own kind."""
    kinds = model.short_names("CUpti_ActivityEnvironmentKind")
    for variant in model.aggregates[union.type].members:
        skip = 0
        for member in model.aggregates[variant.type].members:
            name = re.sub(r"(?=[A-Z])", "_", member.name).upper()
            for column in _columns(model, name, member):
                value = kinds[variant.name.upper()]
                yield replace(
                    column,
                    field=field,
                    read="part",
                    skip=skip,
                    guard="ENVIRONMENT_KIND",
                    guard_value=value,
                )
            skip += model.size(member)
