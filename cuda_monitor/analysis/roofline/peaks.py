"""The most that a device can compute and move in a second. docs/kernels.md has the sources."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cuda_monitor.analysis.columns import has
from cuda_monitor.analysis.multiprocessors import LIMITS
from cuda_monitor.analysis.roofline.cost import MATRIX_FAMILIES
from cuda_monitor.tables import Device, Tables

PRECISIONS = "float64", "float32", "tf32", "float16", "bfloat16", "float8", "int8"
_HOPPER = 67, 67, 494.5, 989, 989, 1979, 1979
_AMPERE = 19.5, 19.5, 156, 312, 312, 0, 624
_MODELS = (
    # The name, multiprocessors, GB/s, and dense TFLOP/s for each precision, or 0 if none is known.
    (r"GB200", 152, 8000, (0, 0, 1250, 2500, 2500, 5000, 5000)),
    (r"B200", 148, 8000, (0, 0, 1125, 2250, 2250, 4500, 4500)),
    (r"H200$", 132, 4800, _HOPPER),
    (r"H100 80GB HBM3", 132, 3350, _HOPPER),
    (r"H100 PCIe", 114, 2048, (51, 51.2, 378, 756, 756, 1513, 1513)),
    (r"A100-SXM4-80GB", 108, 2039, _AMPERE),
    (r"A100 80GB PCIe", 108, 1935, _AMPERE),
    (r"A100-(?:SXM4|PCIE)-40GB", 108, 1555, _AMPERE),
    (r"A100", 108, 0, _AMPERE),
    (r"L40S", 142, 864, (1.4, 91.6, 183, 362, 362, 733, 733)),
    (r"L4", 58, 300, (0.5, 30.3, 60, 121, 121, 242, 242)),
    (r"A10", 72, 600, (1, 31.2, 62.5, 125, 125, 0, 250)),
    (r"T4", 40, 300, (0, 8.1, 0, 65, 0, 0, 130)),
    (r"V100-SXM2", 80, 900, (7.8, 15.7, 0, 125, 0, 0, 0)),
    (r"V100-PCIE", 80, 900, (7.1, 14.1, 0, 112, 0, 0, 0)),
)
_WITH_64_LANES = "7.0", "7.5", "8.0"
"""Other capabilities have 128 lanes, each of which multiplies and adds once a cycle."""
_COMPLEX = {"complex64": "float32", "complex128": "float64"}
_WITHOUT_TENSOR_CORES = re.compile(r"sgemm|cgemm|ffma|simt|gemv|gemmSN|dot_kernel|depthwise")
_TF32 = re.compile(r"tf32|tensorop|nvjet|fmha_cutlass")


class DevicePeaks(NamedTuple):
    """What is not known is NaN, or has no entry."""

    bytes_per_s: float
    flops_per_s: Mapping[str, float]
    """By precision."""

    def of(self, precision: str) -> float:
        return self.flops_per_s.get(precision, math.nan)


def device_peaks(tables: Tables, device_id: int) -> DevicePeaks:
    """What the device's attributes give, if they were recorded, and else a listed model's peaks."""
    device = next((each for each in tables.info.devices if each.id == device_id), Device(device_id))
    bandwidth, rates = math.nan, {}
    for name, multiprocessors, gigabytes, teraflops in _MODELS:
        # A slice of a GPU has the name of the whole in its own, and fewer multiprocessors.
        if re.search(rf"\b{name}\b", device.name) and device.multiprocessors == multiprocessors:
            bandwidth = gigabytes * 1e9 or math.nan
            rates = {p: rate * 1e12 for p, rate in zip(PRECISIONS, teraflops, strict=True) if rate}
            break
    bandwidth = device.memory_bytes_per_s or bandwidth
    if device.clock_hz and device.compute_capability in LIMITS:
        lanes = 64 if device.compute_capability in _WITH_64_LANES else 128
        rates["float32"] = 2 * lanes * device.multiprocessors * device.clock_hz
    described = tables.with_context("device")
    if has(described, "id", "global_memory_bandwidth"):
        kilobytes = described["global_memory_bandwidth"][described["id"] == device_id]
        bandwidth = int(kilobytes.max(initial=0)) * 1e3 or bandwidth
    return DevicePeaks(bandwidth, rates)


def precision(family: str, dtype: str, kernels: Sequence[str], peaks: DevicePeaks) -> str:
    """Which of a device's peaks applies to an operator with operands of this type."""
    dtype = _COMPLEX.get(dtype, "float8" if dtype.startswith("float8") else dtype)
    if family not in MATRIX_FAMILIES:
        return dtype and ("float64" if dtype == "float64" else "float32")
    if dtype != "float32":
        return dtype
    if "float16" in peaks.flops_per_s and "tf32" not in peaks.flops_per_s:
        return dtype
    # The higher peak applies unless the names of the kernels rule it out.
    is_plain = all(_WITHOUT_TENSOR_CORES.search(k) and not _TF32.search(k) for k in kernels)
    return dtype if is_plain else "tf32"
