"""The instrument that gives each NCCL kernel its operation, size and group."""

from __future__ import annotations

import sys
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

import numpy as np

from cuda_monitor._native.origins import nccl, tree
from cuda_monitor.analysis.columns import column, where
from cuda_monitor.recording.batches import replayed_nodes
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.recording.origins import tracking
from cuda_monitor.tables import Rows, schema

_MOST_WAITING_CALLS = 1 << 14
_MOST_REPORTED_NODES = 1 << 18
_CAPTURED_CALL = np.dtype(
    [
        *((name, "<u8") for name in ("input_bytes", "output_bytes", "group")),
        *((name, "<u4") for name in ("group_size", "operation")),
    ]
)
"""The native `CollectiveCall`."""


@dataclass(eq=False)
class CollectiveInstrument(Instrument):
    """A call is a row of one batch, and context for any later one that has its kernel."""

    kind = "collectives"

    _waiting: Rows | None = None
    """The latest logged calls."""
    _reported_nodes: OrderedDict[tuple[int, int], None] = field(default_factory=OrderedDict)
    """The captured calls that have had their row, those that were replayed last at the end."""

    def take(self, draft: Draft) -> None:
        if (logged := draft.logged.get("collectives")) is None:
            return
        earlier = logged[:0] if self._waiting is None else self._waiting
        self._waiting = np.concatenate([earlier, logged])[-_MOST_WAITING_CALLS:]
        if len(earlier):
            launched = column(draft.arrays.get("kernels", earlier[:0]), "correlation_id")
            earlier = where(earlier, earlier["correlation_id"] >= launched.min(initial=2**63))
        labels = replayed_nodes.labels(draft)
        labels = where(labels, labels["collective"] != 0)
        if not (len(logged) or len(earlier) or len(labels)):
            return
        members = self._members()
        texts = b"".join(map(tree.text, labels["collective"].tolist()))
        captured = _rows(np.frombuffer(texts, _CAPTURED_CALL), members, draft)
        captured["graph_node_id"] = labels["graph_node_id"]
        captured["timestamp"] = np.maximum(labels["since"], self.began)
        keys = labels[["graph_node_id", "since"]].tolist()
        is_new = np.array([self._note_replay(key) for key in keys], np.bool_)
        if len(logged) or is_new.any():
            own = np.concatenate([captured[is_new], _rows(logged, members, draft)])
            draft.add("collectives", own)
        draft.context["collectives"] = np.concatenate(
            [captured[~is_new], _rows(earlier, members, draft)]
        )
        draft.note_missing_detail(tracking.failure("collectives"))

    def _note_replay(self, key: tuple[int, int]) -> bool:
        """Whether this is the first that is known of a captured call."""
        is_new = key not in self._reported_nodes
        self._reported_nodes[key] = None
        self._reported_nodes.move_to_end(key)
        if len(self._reported_nodes) > _MOST_REPORTED_NODES:
            self._reported_nodes.popitem(last=False)
        return is_new

    def _members(self) -> dict[int, str]:
        return group_members()


def group_members() -> dict[int, str]:
    """The ranks of this process's groups, by their size, for each size that has only one."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    found = defaultdict(set)
    for ranks in list(getattr(world, "pg_group_ranks", {}).values()):
        found[len(ranks)].add(str(sorted(ranks)))
    return {size: texts.pop() for size, texts in found.items() if len(texts) == 1}


def _rows(calls: Rows, members: dict[int, str], draft: Draft) -> Rows:
    rows = np.zeros(len(calls), schema.dtype("collectives"))
    for name in set(calls.dtype.names or ()) & set(rows.dtype.names or ()):
        rows[name] = calls[name]
    kinds = calls[["operation", "group", "group_size"]].tolist()
    ids = {kind: tuple(draft.strings.add_all(_texts(members, *kind))) for kind in set(kinds)}
    rows[["operation_id", "group_id", "group_ranks_id"]] = [ids[kind] for kind in kinds]
    return rows


def _texts(members: dict[int, str], operation: int, group: int, size: int) -> tuple[str, str, str]:
    name = nccl.OPERATIONS[operation]
    # A pair of ranks that send to each other can have a communicator that is no process group.
    ranks = "" if name == "send_recv" else members.get(size, "")
    return name, f"{group >> 32:08x}" if group else "", ranks
