"""The calls of operators that launched GPU work, each with its cost."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cuda_monitor.analysis.origins import Origin
from cuda_monitor.analysis.roofline import cost, streaming
from cuda_monitor.analysis.roofline.attention import attention_cost
from cuda_monitor.analysis.roofline.call_tally import CallTally
from cuda_monitor.analysis.roofline.convolutions import ConvolutionCosts
from cuda_monitor.analysis.roofline.cost import CallCost
from cuda_monitor.analysis.roofline.families import family_of, plain_name
from cuda_monitor.analysis.roofline.inputs import parse_inputs
from cuda_monitor.analysis.roofline.matmuls import matmul_cost
from cuda_monitor.tables import Tables

_ON_LISTS = re.compile(r"aten::(?:cat$|(?P<in_chunks>_foreach_|_fused_adam))")
_LIST = re.compile(r"\w+\[\d+\] in [\d,]+ tensor")


class AlikeCalls(NamedTuple):
    """Calls on one device with the same origin and the same main kernels."""

    origin: Origin
    device_id: int
    family: str
    kernels: tuple[str, ...]
    """The names of one call's main kernels."""
    calls: int
    total_ns: int
    each: CallCost


def alike_calls(tally: CallTally, tables: Tables) -> Iterator[AlikeCalls]:
    """The tally's calls. Only the origins of `tables` are looked at."""
    convolutions = ConvolutionCosts(tables)
    for (site, names), (count, time) in tally.calls().items():
        origin, calls = site.origin, count * bool(names)
        each = _cost(origin, names, convolutions) if names else CallCost(0, 0)
        on_lists = _ON_LISTS.match(origin.operator)
        if on_lists and on_lists["in_chunks"] and site.is_replayed:
            each = CallCost(note="in a graph, its kernels do not show where a call ends")
        yield AlikeCalls(origin, site.device_id, family_of(origin), names, calls, time, each)


def _cost(origin: Origin, kernels: Sequence[str], convolutions: ConvolutionCosts) -> CallCost:
    family, name, inputs = family_of(origin), plain_name(origin), parse_inputs(origin.inputs)
    if family == cost.OTHER:
        return CallCost(note="no formula")
    if not inputs.tensors:
        return cost.NO_SHAPES
    if _ON_LISTS.match(origin.operator) and not _LIST.match(origin.inputs):
        return CallCost(note="the types or sizes of a list's tensors are not recorded")
    match family:
        case cost.ELEMENTWISE if name in streaming.PASSES:
            return streaming.passes_cost(name, inputs.tensors[0])
        case cost.MATMUL:
            return matmul_cost(name, inputs.tensors, kernels)
        case cost.ATTENTION:
            return attention_cost(name, inputs, kernels)
        case cost.CONVOLUTION:
            return convolutions.cost(origin, inputs, kernels)
        case cost.ELEMENTWISE:
            return streaming.elementwise_cost(name, inputs.tensors, origin.operator.endswith("_"))
        case cost.REDUCTION:
            return streaming.reduction_cost(inputs.tensors)
        case _:
            return streaming.normalization_cost(name, inputs.tensors)
