"""Whether a step's records are all there, and whether its phases can still be known if they are not."""

from typing import NamedTuple

import numpy as np

from ..columns.intervals import Intervals
from ..columns.joins import Keyed
from ..columns.rows import NEVER, NO_TIME, Array, Blindness, TaskFlag, column_at, flagged, join, pick
from ..columns.table import Table
from ..results import Step
from ..store.store import Store
from ..store.timeline import Timeline
from .phases import Phases, occupancy

MAX_UNKNOWN_SHARE = 0.01  # of a step's tasks or time. Beyond this, its phases would be a guess
MAX_LOST_TASKS = 300_000  # more are not placed in time, and their span has no phases

NO_DEVICE = "the capture has no device data"
NO_CLOCK = "op_range counts ticks and the capture has no clock anchor: state the frequency with --counter-mhz"
CUT_SHORT = "the files end before this step's tasks do"
LOST = "tasks were launched that the device's log lacks"
UNNAMED = "kernels ran that the host's records lack"
UNLINKED = "the host's launch records are missing, so waits for peers cannot be told from free time"
NOT_RECORDED = "the device was not being profiled during this step"
DAMAGED = "some of this step's host records are damaged"
DAMAGED_EXPORT = "the file has damaged rows, which may have been this step's"
BAD_TIME = "a record of this step has an impossible time"
BLINDNESS = {
    Blindness.NOT_EXPORTED: "the export leaves out the device's work in this step",
    Blindness.BAD_TIME: BAD_TIME,
    Blindness.LOST_RECORDS: "the capture lacks some of this step's records",
    Blindness.NEVER_ENDED: "a task began and has no end record",
    Blindness.UNLINKED: UNLINKED,
}


class TaskCounts(NamedTuple):
    """A step's tasks. `kernels` are those with a launch, and `lost` includes `unfinished`."""

    work: int
    kernels: int
    linked: int
    lost: int
    unfinished: int


def mark_incomplete(step: Step, why: str) -> None:
    step.complete, step.missing = False, why


def mark_if_cut(step: Step, end: int, store: Store) -> None:
    if store.is_damaged:
        mark_incomplete(step, DAMAGED_EXPORT)
    if end > store.whole_until:
        mark_incomplete(step, CUT_SHORT)
        step.cut_short = True


def blindness(spots: Table, start: int, end: int) -> str | None:
    """Why some part of this time is unknown, if a blind spot lies in it."""
    for rows in spots.overlapping(start + 1, end - 1) if len(spots) else ():
        if len(rows):
            return BLINDNESS[Blindness(int(rows["cause"][0]))]
    return None


def hides_collectives(kernels: int, linked: int, unexplained_ns: int, duration_ns: int) -> bool:
    """Only the host's records make tasks a collective. Kernels without a launch show that those are missing."""
    return kernels - linked > MAX_UNKNOWN_SHARE * kernels and unexplained_ns > MAX_UNKNOWN_SHARE * duration_ns


def is_mostly_known(store: Store, timeline: Timeline, low: int, high: int, lost: Array | None) -> bool:
    """Whether lost tasks and blind spots can hide no more than a small share of this time.

    Time in which a kernel computes is known whatever else ran then. No `lost` stands for too many to place.
    """
    if lost is None:
        return False
    spans = [_places_of_lost(timeline, lost, low, high)] if len(lost) else []
    for table in (timeline.blind_spots, store.launch_gaps):
        spans += [Intervals.covering(rows["start"], rows["end"]) for rows in table.overlapping(low, high)]
    if not spans:
        return True
    starts, ends = (np.concatenate(edges).clip(low, high) for edges in zip(*spans, strict=True))
    unknown, hidden_ns = Intervals.covering(starts, ends), 0
    if not len(unknown.start):
        return True
    for piece in occupancy(timeline, int(unknown.start[0]), int(unknown.end[-1])):
        idle = piece.compute.gaps(piece.low, piece.high)
        hidden_ns += int((unknown.length_before(idle.end) - unknown.length_before(idle.start)).sum())
    return hidden_ns <= MAX_UNKNOWN_SHARE * (high - low)


def _places_of_lost(timeline: Timeline, lost: Array, low: int, high: int) -> Intervals:
    """A stream runs its tasks in order, so a lost task ran between the two that were launched around it."""
    starts, ends = lost["launch"].copy(), np.full(len(lost), NEVER)
    for tasks in timeline.tasks.overlapping(low, high):
        tasks = pick(tasks, tasks["launch"] != NO_TIME)
        by_launch = Keyed(tasks["stream"], tasks["launch"])
        before = by_launch.latest(lost["stream"], lost["launch"] - 1)
        after = by_launch.earliest(lost["stream"], lost["launch"] + 1)
        starts = np.maximum(starts, column_at(tasks, "end", before, NO_TIME))
        ends = np.minimum(ends, column_at(tasks, "start", after, NEVER))
    return Intervals.covering(starts, ends)


def time_of_lost(timeline: Timeline) -> Intervals:
    """When the tasks that the device's log lacks may have run. With too many, that is any time after the first."""
    if (lost := lost_between(timeline, NO_TIME, NEVER, MAX_LOST_TASKS)) is None:
        return Intervals(np.array([timeline.lost.extent("launch")[0]]), np.array([NEVER]))
    return _places_of_lost(timeline, lost, NO_TIME, NEVER)


def lost_between(timeline: Timeline, low: int, high: int, most: int) -> Array | None:
    """The lost tasks that were launched in this time, or None if there are more than `most`."""
    parts, count = [], 0
    for rows in timeline.lost.overlapping(low, high, "launch"):
        parts.append(rows)
        count += len(rows)
        if count > most:
            return None
    return join(parts, timeline.lost.dtype)


def count_unfinished(lost: Array) -> int:
    return int(flagged(lost, TaskFlag.UNFINISHED).sum())


def add_phases(step: Step, timeline: Timeline, found: Phases, counts: TaskCounts, is_known: bool) -> bool:
    """Fills in what the device did, as far as that can be known. Returns whether the step has phases."""
    step.lost_tasks = counts.lost
    if not len(timeline.tasks):
        mark_incomplete(step, NO_DEVICE)
        return False
    step.kernels, step.linked_kernels = counts.kernels + int(found.unlaunched), counts.linked
    is_unfinished = step.cut_short or counts.unfinished > 0
    if is_unfinished:
        mark_incomplete(step, CUT_SHORT)
    elif counts.lost:
        mark_incomplete(step, LOST)
    elif found.unnamed:
        mark_incomplete(step, UNNAMED)
    if is_unfinished or not is_known or counts.lost > MAX_UNKNOWN_SHARE * counts.work:
        return False
    duration = step.duration_ns or 0
    if hides_collectives(step.kernels, step.linked_kernels, int(found.unexplained), duration):
        mark_incomplete(step, UNLINKED)
        return False
    step.compute_ns, step.communication_ns = int(found.compute), int(found.communication)
    step.bubble_ns, step.overlapped_ns = int(found.bubble), int(found.overlapped)
    step.free_ns = duration - step.compute_ns - step.communication_ns - step.bubble_ns
    return True
