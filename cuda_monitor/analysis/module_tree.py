"""The modules that launched some rows, as a tree in which each holds the work of those inside."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column
from cuda_monitor.analysis.origin_names import OriginGroups, module_chain


class ModuleTree(NamedTuple):
    """An entry for each module, after the one around it. Work outside any has entries too."""

    names: list[str]
    models: list[str]
    depths: Column
    own_nodes: Column
    """For each group of rows, the entry of its innermost module."""
    stop: Column
    """The entries of the modules inside the one at `i` are those from `i + 1` up to `stop[i]`."""


def module_tree(found: OriginGroups) -> ModuleTree:
    """The tree of these rows' modules. Models of different classes are kept apart."""
    names = found.names("module")
    keys = [(o.model, o.module, name) for o, name in zip(found.origins, names, strict=True)]
    leaves = {}
    for (model, module, name), origin in dict(zip(keys, found.origins, strict=True)).items():
        chain = module_chain(origin)
        leaves[model, module, name] = (model, *chain) if name in chain else (model, *chain, name)
    nodes = sorted({leaf[:stop] for leaf in leaves.values() for stop in range(2, len(leaf) + 1)})
    numbers = {node: number for number, node in enumerate(nodes)}
    stop = list(range(1, len(nodes) + 1))
    for number, node in reversed(list(enumerate(nodes))):
        if (parent := numbers.get(node[:-1])) is not None:
            stop[parent] = max(stop[parent], stop[number])
    return ModuleTree(
        names=[node[-1] for node in nodes],
        models=[node[0] for node in nodes],
        depths=np.array([len(node) - 2 for node in nodes], np.int32),
        own_nodes=np.array([numbers[leaves[key]] for key in keys], np.int32),
        stop=np.array(stop, np.int32),
    )
