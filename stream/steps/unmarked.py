"""A capture without marks is one unnumbered span."""

import numpy as np

from ..columns.rows import NEVER, NO_TIME, TaskFlag, flagged
from ..results import PHASES, Step, Tally
from ..store.clock import EARLIEST_NS, Clock
from ..store.store import Store, Timeline
from ..waiting import SIBLING_SECONDS, Delayed
from .builder import (
    CUT_SHORT,
    MAX_LOST_SHARE,
    NO_CLOCK,
    NO_DEVICE,
    add_phases,
    blindness,
    hides_collectives,
    mark_if_cut,
)
from .phases import Phases, phases


class RunningTally:
    """Adds up a device's time as it becomes known."""

    def __init__(self, device: int, timeline: Timeline) -> None:
        self._device, self._timeline = device, timeline
        self._totals = dict.fromkeys(PHASES, 0)
        self._until = NO_TIME
        self._known_until = Delayed(SIBLING_SECONDS, NO_TIME)  # marks may be about to land
        self._tasks = self._lost = self._kernels = self._linked = 0

    def advance(self, now: float | None, final: bool) -> Tally | None:
        timeline = self._timeline
        low, high = max(self._until, timeline.bounds[0]), min(timeline.started_until, timeline.bounds[1])
        if now is not None:
            self._known_until.observe(now, high)
        high = high if final else self._known_until.value
        if high <= low:
            return None
        lost = sum(int((~flagged(rows, TaskFlag.UNFINISHED)).sum()) for rows in timeline.lost.blocks(self._lost))
        is_sound = lost <= MAX_LOST_SHARE * (len(timeline.tasks) - self._tasks)
        self._until, self._tasks, self._lost = high, len(timeline.tasks), len(timeline.lost)
        kernels, linked = timeline.kernels - self._kernels, timeline.linked_kernels - self._linked
        self._kernels, self._linked = timeline.kernels, timeline.linked_kernels
        found = phases(timeline, np.array([low]), np.array([high]))
        if not is_sound or hides_collectives(kernels, linked, int(found.unexplained[0]), high - low):
            return None
        busy = [int(each[0]) for each in found[:3]]
        for phase, ns in zip(PHASES, (*busy, high - low - sum(busy)), strict=True):
            self._totals[phase] += ns
        return Tally(self._device, dict(self._totals))


def device_span(store: Store, device: int, timeline: Timeline, calls: tuple[int, int]) -> Step | None:
    """The window of the vendor's Overlap Analysis."""
    low, high = timeline.bounds
    if low > high:
        step = host_span(store, calls)
        if step:
            step.device, step.lost_tasks, step.complete = device, len(timeline.lost), not len(timeline.lost)
        return step
    found = Phases(*(each[0] for each in phases(timeline, np.array([low]), np.array([high]))))
    unfinished = sum(int(flagged(rows, TaskFlag.UNFINISHED).sum()) for rows in timeline.lost.blocks())
    step = Step(device=device, start_ns=low if timeline.dated else None, duration_ns=high - low)
    step.clock_offset_ns = timeline.lead
    mark_if_cut(step, high, store)
    step.host_ops = store.host_ops if len(store.ops) else None
    # What never ran lies beyond the span, and takes nothing from its phases.
    totals = {"lost": len(timeline.lost) - unfinished, "unfinished": 0, "work": timeline.kernels}
    totals |= {"kernels": timeline.kernels - int(found.unlaunched), "linked": timeline.linked_kernels}
    if cause := blindness(timeline, low, high):
        step.complete, step.missing, step.lost_tasks = False, cause, totals["lost"]
    elif add_phases(step, timeline, found, totals):
        step.preparing_ns = 0
    if unfinished or timeline.recorded_until != NEVER:
        step.complete, step.missing, step.lost_tasks = False, step.missing or CUT_SHORT, len(timeline.lost)
    return step


def host_span(store: Store, calls: tuple[int, int]) -> Step | None:
    clock = store.clock if store.clock and len(store.ops) else Clock()
    extents = store.ops.extent(), store.cpu_kernels.extent(), calls
    low, high = next((extent for extent in extents if extent[0] <= extent[1]), (0, -1))
    if low > high:
        return None
    step = Step(
        start_ns=low if clock.dated and low >= EARLIEST_NS else None,
        duration_ns=high - low if clock.timed else None,
        host_ops=store.host_ops if len(store.ops) else None,
        missing=NO_DEVICE if clock.timed else NO_CLOCK,
    )
    mark_if_cut(step, high, store)
    return step
