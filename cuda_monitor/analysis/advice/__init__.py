"""What wastes time in a trace's steady steps, where that is, and what to do about it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from cuda_monitor.analysis.advice import fusion, grids, host, matmuls, resources, waits
from cuda_monitor.analysis.advice.places import place
from cuda_monitor.analysis.advice.scene import Fault, Scene
from cuda_monitor.analysis.columns import Column, column, largest_first, split
from cuda_monitor.analysis.critical_path.sampling import Sample, sample
from cuda_monitor.analysis.pieces import Pieces, as_pieces
from cuda_monitor.analysis.steps import NO_STEPS, Steps, find_steps
from cuda_monitor.analysis.units import duration
from cuda_monitor.tables import Rows, Tables, schema
from cuda_monitor.tables.health import SAMPLED
from cuda_monitor.tables.memo import remembering

_LEAST_FRACTION, _LEAST_NS = 0.02, 200_000
"""A finding must save both this share of the judged time and this much in all."""
_NEARLY_ALL = 0.8

Rule: TypeAlias = Callable[[Scene], Fault | None]
_WAITS = waits.blocking_sync, waits.pageable_copy, waits.synchronous_copy, waits.allocation_in_loop
_SYMPTOMS = host.launch_bound, host.host_bound
_CAUSES = *_WAITS, fusion.unfused_optimizer, fusion.unfused_elementwise
"""A host looks slow if it loses its lead to a wait, or has needless kernels to launch. A symptom is
left out if fixing such causes cures most of it, unless its own fix saves nearly as much."""
RULES: tuple[Rule, ...] = (
    *_WAITS,
    *_SYMPTOMS,
    host.recompilation,
    host.lazy_loading,
    matmuls.unaligned_matmul,
    matmuls.float32_matmul,
    fusion.unfused_optimizer,
    fusion.unfused_elementwise,
    fusion.layout_conversion,
    fusion.type_conversion,
    grids.small_grid,
    resources.register_spill,
    resources.low_occupancy,
)
"""Each bears the name that users see."""

_DTYPE = np.dtype(
    [
        ("rule", object),
        ("device_id", np.uint32),
        ("at_stake_ns", np.int64),
        ("span_fraction", np.float64),
        ("evidence", object),
        ("fix", object),
        ("per_step_ns", np.int64),
        ("steps", np.int64),
        ("where", object),
        ("file", object),
        ("line", np.int64),
        ("module", object),
        ("scope", object),
        ("start", np.int64),
        ("end", np.int64),
    ]
)


def advice(trace: Tables | Pieces, *, whole: bool = False, within: Tables | None = None) -> Rows:
    """Findings by what their fixes should save. A rule whose records are missing stays silent.

    `within` is a selection from the trace, which keeps the findings that are mostly in it.
    """
    trace = as_pieces(trace)
    if SAMPLED in trace.outline.health.notes:  # The time between samples would pass for idle.
        return np.empty(0, _DTYPE)
    steps = NO_STEPS if whole else find_steps(trace)
    return _findings(sample(trace, steps), steps, within)


@remembering()
def _findings(part: Sample, steps: Steps, within: Tables | None) -> Rows:
    if not len(part.blocks.found.work):
        return np.empty(0, _DTYPE)
    scene = Scene(part)
    faults = {rule: fault for rule in RULES if (fault := rule(scene))}
    span = part.span_ns or scene.span
    savings, findings = _Savings(scene, faults, part.weights, steps.count, span), []
    for rule, fault in faults.items():
        if within is not None and not _is_mostly_in(within, scene, fault):
            continue
        if verdict := savings.verdict(rule):
            findings.append(_row(scene, steps.count, span, rule.__name__, fault, *verdict))
    rows = np.array(findings, _DTYPE)
    return largest_first(rows, rows["at_stake_ns"])


def _is_mostly_in(selection: Tables, scene: Scene, fault: Fault) -> bool:
    tables = ("api_calls",) if fault.is_in_calls else schema.GPU_TABLES
    selected = np.concatenate([column(selection[table], "start", np.int64) for table in tables])
    starts = (scene.calls if fault.is_in_calls else scene.work)["start"][fault.rows]
    return bool(fault.weights[np.isin(starts, selected)].sum() > fault.weights.sum() / 2)


class _Savings:
    """How much sooner the program finishes the judged work, in replays without some faults."""

    def __init__(
        self, scene: Scene, faults: dict[Rule, Fault], weights: Column, steps: int, span: int
    ) -> None:
        self._scene, self._faults, self._steps, self._span = scene, faults, steps, span
        self._least = max(_LEAST_FRACTION * span, _LEAST_NS)
        judged = np.flatnonzero(scene.judges_work)
        by_device = [judged[own] for own in split(scene.work["device_id"][judged])]
        self._devices = [int(scene.work["device_id"][rows[0]]) for rows in by_device]
        self._rows = [judged, *by_device] if by_device[1:] else by_device
        """The work of the whole program, and if it has several devices, that of each."""
        self._weights = [np.append(weights, 1)[scene.step_of_work[rows]] for rows in self._rows]
        self._finished = self._finish(scene.times.end)
        self._known: dict[tuple[frozenset[Rule], bool], Column] = {}

    def verdict(self, rule: Rule) -> tuple[int, int, str] | None:
        """The device that gains most, the program's gain and a remark, if that is worth showing."""

        def saved_by(*rules: Rule, at_best: bool = False) -> int:
            return int(self._without(*rules, at_best=at_best)[0])

        saving = saved_by(rule)
        device = self._devices[self._without(rule)[-len(self._devices) :].argmax()]
        if saving < self._least:
            if rule not in _WAITS or not saving:
                return None
            # One wait hides another: the host has no lead to lose at the second.
            later = saved_by(*_WAITS) - saved_by(*(other for other in _WAITS if other is not rule))
            each = duration(later / max(self._steps, 1))
            remark = f" This is worth {each} once the other waits are gone."
            return (device, saving, remark) if later >= self._least else None
        if rule in _SYMPTOMS:
            causes = [cause for cause in _CAUSES if self.verdict(cause)]
            by_causes = saved_by(*causes, at_best=True)
            is_cured = saved_by(rule, *causes, at_best=True) - by_causes < saving / 2
            if is_cured and saving < _NEARLY_ALL * by_causes:
                return None
        return device, saving, ""

    def _finish(self, end: Column) -> Column:
        """For each of `_rows`, the sum of how far each row moves its end, by that row's weight."""
        moves = (np.diff(np.maximum.accumulate(end[rows]), prepend=0) for rows in self._rows)
        return np.array(list(map(np.dot, moves, self._weights))).astype(np.int64)

    def _without(self, *rules: Rule, at_best: bool = False) -> Column:
        found = frozenset(self._faults.keys() & rules)
        if not found:
            return np.zeros(len(self._rows), np.int64)
        if (found, at_best) not in self._known:
            delays = self._scene.delays.copy()
            for rule, fault in self._faults.items():
                if rule in found:
                    fault.remove(delays)
                    if at_best and fault.may_remove:
                        fault.may_remove(delays)
            saved = self._finished - self._finish(self._scene.replay(delays).end)
            self._known[found, at_best] = saved.clip(0, self._span)
        return self._known[found, at_best]


def _row(
    scene: Scene,
    steps: int,
    span: int,
    rule: str,
    fault: Fault,
    device: int,
    saving: int,
    remark: str,
) -> tuple[object, ...]:
    at = place(scene, fault)
    evidence = fault.evidence + remark
    if at.module:
        is_word = evidence[1:2].islower()
        evidence = f"{at.module}: {evidence[0].lower() if is_word else evidence[0]}{evidence[1:]}"
    if at.other_lines:
        named = " and ".join(f"{line} ({share:.0%})" for line, share in at.other_lines)
        evidence += f" Part of it is at {named}."
    if scene.steps.count < steps:
        evidence += f" This is from a sample of {scene.steps.count:,} steps."
    elif not steps and scene.span < span:
        evidence += f" This is from a sample of {len(scene.work):,} launches."
    file, line = (at.line.file, at.line.line) if at.line else ("", 0)
    amounts = saving, saving / span, evidence, fault.fix, saving // max(steps, 1), steps
    return rule, device, *amounts, at.where, file, line, at.module, at.scope, at.start, at.end
