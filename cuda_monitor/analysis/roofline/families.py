"""The family of an operator, which says what formula gives its cost."""

from __future__ import annotations

from cuda_monitor.analysis.origins import Origin
from cuda_monitor.analysis.roofline import cost, streaming
from cuda_monitor.analysis.roofline.attention import ATTENTIONS
from cuda_monitor.analysis.roofline.convolutions import CONVOLUTIONS
from cuda_monitor.analysis.roofline.matmuls import MATMULS

FAMILIES = {
    **dict.fromkeys(MATMULS, cost.MATMUL),
    **dict.fromkeys(CONVOLUTIONS, cost.CONVOLUTION),
    **dict.fromkeys(ATTENTIONS, cost.ATTENTION),
    **dict.fromkeys(streaming.ELEMENTWISE_OPERATORS, cost.ELEMENTWISE),
    **dict.fromkeys(streaming.PASSES, cost.ELEMENTWISE),
    **dict.fromkeys(streaming.REDUCTIONS, cost.REDUCTION),
    **dict.fromkeys(streaming.NORMALIZATIONS, cost.NORMALIZATION),
}


def plain_name(origin: Origin) -> str:
    """As `add` for `aten::add_` or `aten::_foreach_add`. Empty for another library's operator."""
    namespace, _, name = origin.operator.partition("::")
    return name.removeprefix("_foreach_").removesuffix("_") if namespace == "aten" else ""


def family_of(origin: Origin) -> str:
    return FAMILIES.get(plain_name(origin), cost.OTHER)
