"""The range profiler, which reads a kernel's counters a few at a time, in several passes."""

from __future__ import annotations

import ctypes

import numpy as np
from numpy.typing import NDArray

from cuda_monitor.cupti._values import address
from cuda_monitor.cupti.profiler import api, call, function, parameters
from cuda_monitor.cupti.profiler.host import ChipMetrics, Image


class RangeProfiler:
    """The profiler of one context. It measures every kernel between a start and a stop."""

    def __init__(self, context: int) -> None:
        made = call("cuptiRangeProfilerEnable", ctx=context)
        self._profiler = {"pRangeProfilerObject": made.pRangeProfilerObject}
        self._kept: list[object] = []
        """What CUPTI, or a callback, has the address of."""

    def close(self) -> None:
        call("cuptiRangeProfilerDisable", **self._profiler)

    def configure(
        self, metrics: ChipMetrics, config: Image, *, with_ranges: bool
    ) -> dict[str, object]:
        """Return what a callback needs for a pass. With `with_ranges`, it names a range too."""
        self._metrics, self._config = metrics, config
        size = call(
            "cuptiRangeProfilerGetCounterDataSize",
            **self._profiler,
            pMetricNames=metrics.chosen,
            numMetrics=len(metrics.chosen),
            maxNumOfRanges=1,
            maxNumRangeTreeNodes=1,
        ).counterDataSize
        self._image = np.zeros(size, np.uint8)
        synchronize = ctypes.CDLL("libcuda.so.1").cuCtxSynchronize
        return {
            "with_ranges": with_ranges,
            "wait": {"function": address(synchronize), "parameters": 0},
            "start": self._native("cuptiRangeProfilerStart"),
            "push": self._native("cuptiRangeProfilerPushRange", pRangeName=b"kernel"),
            "pop": self._native("cuptiRangeProfilerPopRange"),
            "stop": self._native("cuptiRangeProfilerStop"),
            "decode": self._native("cuptiRangeProfilerDecodeData"),
        }

    def begin_kernel(self) -> None:
        """Forget the counters so far. Call only between whole cycles of passes."""
        call(
            "cuptiRangeProfilerCounterDataImageInitialize",
            **self._profiler,
            counterDataSize=len(self._image),
            pCounterData=self._image,
        )
        call(
            "cuptiRangeProfilerSetConfig",
            **self._profiler,
            configSize=len(self._config),
            pConfig=self._config,
            counterDataImageSize=len(self._image),
            pCounterDataImage=self._image,
            range=api.CUPTI_AutoRange,
            replayMode=api.CUPTI_UserReplay,
            maxRangesPerPass=1,
            numNestingLevels=1,
            minNestingLevel=1,
            targetNestingLevel=1,
        )

    def values(self) -> NDArray[np.float64] | None:
        """The kernel's metrics after its last pass, or None if CUPTI did not measure it."""
        found = call(
            "cuptiRangeProfilerGetCounterDataInfo",
            pCounterDataImage=self._image,
            counterDataImageSize=len(self._image),
        )
        values = self._metrics.evaluate(self._image, min(found.numTotalRanges, 1))
        return None if np.isnan(values).all() else values.ravel()

    def _native(self, name: str, **members: object) -> dict[str, int]:
        struct = parameters(name, **self._profiler, **members)
        self._kept.append(struct)
        return {"function": address(function(name)), "parameters": ctypes.addressof(struct)}
