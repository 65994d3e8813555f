"""`JournalOrigins`: moves the origins in a journal's rows into this process's own tree.

The usual instruments can then read their lines, modules and operators.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from cuda_monitor._native.origins import tree
from cuda_monitor._native.origins.tree import NodeKind
from cuda_monitor.analysis.columns import has
from cuda_monitor.recording.batches import replayed_nodes
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.tables import Rows

_WITH_NODES = (NodeKind.BACKWARD, NodeKind.UNMATCHED_BACKWARD)
"""The values of these kinds are nodes. The first value of any other is a text."""


@dataclass(eq=False)
class JournalOrigins(Instrument):
    """It must come before the others."""

    keys: array[int] = field(default_factory=lambda: array("Q"))
    """The agent's nodes, by id."""
    texts: list[bytes] = field(default_factory=lambda: [b""])
    labels: bytes = b""
    """Those of all its graphs' nodes."""
    _replayed: set[int] = field(default_factory=set)
    """The graph nodes of all the batches so far, as a trace keeps only its last one's context."""
    _own_nodes: dict[int, int] = field(default_factory=lambda: {0: 0})

    def take(self, draft: Draft) -> None:
        if has(calls := draft.arrays.get("api_calls", np.empty(0)), "origin_id"):
            _translate(calls, "origin_id", self._own_node)
        if (operators := draft.logged.get("operators")) is not None:
            _translate(operators, "name_id", self._own_text)
            _translate(operators, "inputs_id", self._own_text)
        if (tensors := draft.logged.get("tensors")) is not None:
            _translate(tensors, "origin_id", self._own_node)
        labels = np.frombuffer(self.labels, replayed_nodes.LABEL)
        self._replayed.update(replayed_nodes.values(replayed_nodes.work_of(draft), "graph_node_id"))
        replayed = np.array(list(self._replayed), np.uint64)
        draft.node_labels = labels[np.isin(labels["graph_node_id"], replayed)]
        _translate(draft.node_labels, "origin_id", self._own_node)
        _translate(draft.node_labels, "collective", self._own_text)

    def _own_text(self, text_id: int) -> int:
        return tree.add_text(self.texts[text_id])

    def _own_node(self, node: int) -> int:
        unknown = []
        while node not in self._own_nodes:
            unknown.append(node)
            node = tree.unpack(self.keys[node])[0]
        own = self._own_nodes[node]
        for node in reversed(unknown):
            _, kind, first, second = tree.unpack(self.keys[node])
            if kind in _WITH_NODES:
                first, second = self._own_node(first), self._own_node(second)
            else:
                first = self._own_text(first)
                second = self._own_text(second) if kind == NodeKind.OPERATOR else second
            # Without room for a node or its text, the path ends early.
            has_room = first or kind in _WITH_NODES
            own = (has_room and tree.add_child(own, NodeKind(kind), first, second)) or own
            self._own_nodes[node] = own
        return own


def _translate(rows: Rows, column: str, own_id: Callable[[int], int]) -> None:
    ids, places = np.unique(rows[column], return_inverse=True)
    rows[column] = np.array(list(map(own_id, ids.tolist())), np.uint32)[places]
