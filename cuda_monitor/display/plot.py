"""A matplotlib timeline. It draws at most a few bars a pixel, and again after each zoom."""

from __future__ import annotations

import zlib
from itertools import pairwise
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from cuda_monitor._support import import_optional
from cuda_monitor.analysis.columns import Column
from cuda_monitor.analysis.counters import Series, series
from cuda_monitor.analysis.names import short_name
from cuda_monitor.analysis.units import counted
from cuda_monitor.analysis.work import COMMUNICATION, COMPUTE, COPY
from cuda_monitor.display.lanes import SCOPE, LaneLayout, Room, TimelineLane, layout
from cuda_monitor.tables import Tables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHADES = {
    SCOPE: ("#cfe8d5", "#fde7b0", "#e3d7f4", "#f9d2d2", "#cdeaf0", "#e4e4d0", "#f6d9ec"),
    COMPUTE: ("#2563b8", "#1c4a8c", "#3b7bd0"),
    COPY: ("#d9730d",),
    COMMUNICATION: ("#8e44ad",),
}
_LEGEND = {COMPUTE: "compute", COPY: "copy, memset", COMMUNICATION: "communication"}
_UNITS = ((10**9, "s"), (10**6, "ms"), (10**3, "µs"), (1, "ns"))
_ROOM = Room(lanes=80, streams=32, threads=4, levels=4, has_calls=False)
_BINS = 1500
_HALF_HEIGHT = 0.42
_FONT_POINTS = 8
_WIDTH_INCHES, _LANE_INCHES, _PANEL_INCHES, _MARGIN_INCHES = 11, 0.32, 1.1, 0.95


def plot(tables: Tables, ax: Axes | None = None) -> Axes:
    """Draw the timeline. A figure of its own also gets a panel for each unit of counter."""
    import_optional("matplotlib", "matplotlib", "Plotting")
    laid_out = layout(tables, _ROOM)
    panels: dict[str, list[Series]] = {}
    if ax is None:
        for line in series(tables) if laid_out.lanes else ():
            panels.setdefault(line.unit, []).append(line)
        axes = _new_axes(len(laid_out.lanes), len(panels))
    else:
        axes = [ax]
    if not laid_out.lanes:
        axes[0].text(0.5, 0.5, "This trace has no GPU work.", ha="center")
        axes[0].set_axis_off()
        return axes[0]

    painter = _BarPainter(axes[0], laid_out)
    for panel, (unit, lines) in zip(axes[1:], panels.items(), strict=True):
        for line in lines:
            label = f"GPU {line.device_id} {line.name}"
            panel.step(painter.to_x(line.times), line.values, where="post", lw=1, label=label)
        panel.set_ylabel(unit)
        panel.legend(fontsize=_FONT_POINTS, loc="upper right", ncols=len(lines))
    hidden = laid_out.hidden
    note = f" ({counted(hidden, 'more lane')} not shown)" if hidden else ""
    axes[-1].set_xlabel(f"time ({painter.unit}){note}")
    return axes[0]


def _new_axes(lanes: int, panels: int) -> list[Axes]:
    from matplotlib import pyplot

    heights = [_LANE_INCHES * max(lanes, 1), *(_PANEL_INCHES for _ in range(panels))]
    figure = pyplot.figure(figsize=(_WIDTH_INCHES, sum(heights) + _MARGIN_INCHES), layout="tight")
    return list(
        figure.subplots(1 + panels, sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    )


class _BarPainter:
    """The bars on one pair of axes."""

    def __init__(self, ax: Axes, laid_out: LaneLayout) -> None:
        from matplotlib.colors import to_rgba_array

        self._ax, self._lanes, self._strings = ax, laid_out.lanes, laid_out.strings
        self._artists: list[Any] = []
        self._origin = min(int(lane.start.min()) for lane in self._lanes)
        span = max(max(int(lane.end.max()) for lane in self._lanes) - self._origin, 1)
        self._scale, self.unit = next(unit for unit in _UNITS if unit[0] <= span)
        hashes = np.array([zlib.crc32(text.encode()) for text in self._strings])
        self._colors = np.zeros((max(_SHADES) + 1, len(hashes), 4))
        for activity, shades in _SHADES.items():
            self._colors[activity] = to_rgba_array(shades)[hashes % len(shades)]

        self._decorate()
        # matplotlib holds bound methods weakly, and nothing else refers to this object.
        ax.callbacks.connect("xlim_changed", lambda _: self._draw())
        ax.set_xlim(0, span / self._scale)

    def to_x(self, times: Column) -> Column:
        """Timestamps as positions on the axis."""
        x: Column = (times - self._origin) / self._scale
        return x

    def _decorate(self) -> None:
        from matplotlib.patches import Patch

        ax = self._ax
        pairs = pairwise(["", *(lane.label for lane in self._lanes)])
        labels = ["" if label == above else label for above, label in pairs]
        ax.set_yticks(range(len(labels)), labels, parse_math=False, usetex=False)
        ax.set_ylim(len(labels) - 0.5, -0.5)
        ax.tick_params(axis="y", length=0)
        ax.spines[["top", "right", "left"]].set_visible(False)
        keys = [
            Patch(color=_SHADES[activity][0], label=label)
            for activity, label in _LEGEND.items()
            if any((lane.activity == activity).any() for lane in self._lanes)
        ]
        if keys:
            place: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1)}
            ax.legend(handles=keys, ncols=3, frameon=False, fontsize=_FONT_POINTS, **place)

    def _draw(self) -> None:
        while self._artists:
            self._artists.pop().remove()
        left, right = sorted(self._ax.get_xlim())
        for y, lane in enumerate(self._lanes):
            self._draw_lane(y, lane, left, right)

    def _draw_lane(self, y: int, lane: TimelineLane, left: float, right: float) -> None:
        start, end = self.to_x(lane.start), self.to_x(lane.end)
        visible = (end >= left) & (start <= right)
        start, end = np.maximum(start, left), np.minimum(end, right)
        step = (right - left) / _BINS
        wide = end - start >= step

        # Bars too thin to see are summed into bins, which are paler the emptier they are.
        thin = np.flatnonzero(visible & ~wide)
        bins = np.minimum((start[thin] - left) / step, _BINS - 1).astype(np.intp)
        fill = np.bincount(bins, (end - start)[thin], _BINS) / step
        samples = np.full(_BINS, -1)
        samples[bins] = thin
        used = np.flatnonzero(samples >= 0)
        colors = self._colors[lane.activity[samples[used]], lane.name_id[samples[used]]]
        colors[:, 3] = np.clip(fill[used], 0.3, 1)
        self._add_bars(y, left + used * step, left + (used + 1) * step, colors)

        bars = np.flatnonzero(visible & wide)
        if len(bars) > 2 * _BINS:  # Each fills a bin, so most are hidden by others.
            bars = bars[:: len(bars) // _BINS]
        self._add_bars(
            y, start[bars], end[bars], self._colors[lane.activity[bars], lane.name_id[bars]]
        )
        points_per_x = self._ax.bbox.width * 72 / self._ax.figure.dpi / (right - left)
        room = ((end - start)[bars] * points_per_x / (0.62 * _FONT_POINTS)).astype(int)
        taken_until = left
        for bar, characters in zip(bars[room >= 4], room[room >= 4].tolist(), strict=True):
            if start[bar] + step >= taken_until:
                text = short_name(self._strings[lane.name_id[bar]], characters)
                self._add_label((start[bar] + end[bar]) / 2, y, text, lane.activity[bar] == SCOPE)
                taken_until = end[bar]

    def _add_bars(self, y: int, start: Column, end: Column, colors: Column) -> None:
        from matplotlib.collections import PolyCollection

        corners = np.empty((len(start), 4, 2))
        corners[..., 0] = np.stack([start, start, end, end], axis=1)
        corners[..., 1] = y + _HALF_HEIGHT * np.array([-1, 1, 1, -1])
        # A white edge parts neighbours of one colour, but would hide a thin bar.
        left, right = self._ax.get_xlim()
        edges = np.where(end - start > abs(right - left) / 150, 0.6, 0)
        style: dict[str, Any] = {"facecolors": colors, "edgecolors": "white", "linewidths": edges}
        bars = PolyCollection(cast(Any, corners), snap=False, **style)
        self._artists.append(self._ax.add_collection(bars, autolim=False))

    def _add_label(self, x: float, y: int, text: str, on_pale: bool) -> None:
        label = self._ax.text(x, y, text, ha="center", va="center", parse_math=False, usetex=False)
        label.set(color="#222222" if on_pale else "white", fontsize=_FONT_POINTS, clip_on=True)
        self._artists.append(label)
