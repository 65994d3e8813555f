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
        self, metrics: ChipMetrics, config: Image, launches: int, *, with_ranges: bool
    ) -> dict[str, object]:
        """Get ready for so many launches, and return what a callback needs to profile any of them.

        `with_ranges` has it put a named range around each.
        """
        self._metrics, self._config = metrics, config
        size = call(
            "cuptiRangeProfilerGetCounterDataSize",
            **self._profiler,
            pMetricNames=metrics.chosen,
            numMetrics=len(metrics.chosen),
            maxNumOfRanges=1,
            maxNumRangeTreeNodes=1,
        ).counterDataSize
        self._images = [np.zeros(size, np.uint8) for _ in range(launches)]
        for image in self._images:
            call(
                "cuptiRangeProfilerCounterDataImageInitialize",
                **self._profiler,
                counterDataSize=size,
                pCounterData=image,
            )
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

    def setting(self, launch: int, pass_index: int) -> dict[str, int]:
        """The call that has one pass's counters added to those of a launch."""
        return self._native(
            "cuptiRangeProfilerSetConfig",
            configSize=len(self._config),
            pConfig=self._config,
            counterDataImageSize=len(self._images[launch]),
            pCounterDataImage=self._images[launch],
            range=api.CUPTI_AutoRange,
            replayMode=api.CUPTI_UserReplay,
            maxRangesPerPass=1,
            numNestingLevels=1,
            minNestingLevel=1,
            passIndex=pass_index,
            targetNestingLevel=1,
        )

    def values(self) -> NDArray[np.float64]:
        """The metrics of the launches, a row for each. One that was not measured has NaN."""
        values = np.full((len(self._images), len(self._metrics.chosen)), np.nan)
        for row, image in zip(values, self._images, strict=True):
            if call(
                "cuptiRangeProfilerGetCounterDataInfo",
                pCounterDataImage=image,
                counterDataImageSize=len(image),
            ).numTotalRanges:
                row[:] = self._metrics.evaluate(image, 1)
        return values

    def _native(self, name: str, **members: object) -> dict[str, int]:
        struct = parameters(name, **self._profiler, **members)
        self._kept.append(struct)
        return {"function": address(function(name)), "parameters": ctypes.addressof(struct)}
