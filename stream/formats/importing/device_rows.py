"""Moves one device's staged rows to the store: linked to their launches, and without those that have a bad time."""

from collections.abc import Iterator

import numpy as np

from ...columns.joins import groups
from ...columns.rows import (
    COLLECTIVE,
    MARK,
    NEVER,
    NO_TIME,
    TASK,
    Array,
    Blindness,
    TaskFlag,
    columns,
    convert,
    flagged,
    join,
    pick,
)
from ...columns.table import Table
from ...store.core_counters import SAME_START_NS, same_start
from ...store.store import Store
from ..staged_rows import MAX_STRAY_RUNS, StagedRows
from ..staging import STAGED_TASK, Staging
from .bad_times import CaptureSpan, Fault, report
from .blind_spots import add_blind_spots, blind_everywhere, blind_unexported_steps
from .launches import Launches
from .step_marks import repair_marks
from .step_overruns import StepOverruns
from .stream_order import StreamOrder
from .task_links import TaskLinks

_BAD_TASK = columns(i8="start end stated_end")  # `end` is the start, so that a bad end does not spoil the index


class DeviceRows:
    def __init__(self, staging: Staging, store: Store, number: int, span: CaptureSpan, launches: Launches) -> None:
        self._staging, self._store, self._number, self._span = staging, store, number, span
        self._links = TaskLinks(staging, store, number, span, launches)
        self._staged, self._timeline = staging.devices[number], store.device(number)
        self._has_steps = bool(len(store.marks) or len(self._staged.marks) or self._staged.steps_are_stated)
        self._descriptions = Table(store.spool, TASK)
        self._bad_collectives = Table(store.spool, _BAD_TASK)  # some formats stage a collective as a task too
        self._stated_steps: dict[int, tuple[int, int]] = {}  # the extent of the rows with each step number
        self._damaged_steps: set[int] = set()
        self._overruns = StepOverruns(np.sort(join(store.marks.blocks(), MARK)["start"]))
        self._has_bad_times = False

    def publish(self) -> Iterator[None]:
        staged, timeline = self._staged, self._timeline
        for rows in self._sound(staged.descriptions, "kernel", is_work=False):
            self._descriptions.append(convert(pick(rows, rows["op_type"] != 0), TASK))
            yield
        yield from self._links.follow_arrows()
        states_bounds = self._span.first <= staged.bounds[0] < staged.bounds[1]
        for rows in self._sound(staged.tasks, "task"):
            tasks = convert(rows, TASK)
            self._describe(tasks)
            if states_bounds:
                tasks["flags"][~flagged(tasks, TaskFlag.COMPUTE)] &= ~np.uint16(TaskFlag.BOUNDS)
            timeline.add_tasks(tasks)
            timeline.backlog_until = max(timeline.backlog_until, self._links.backlog_end(rows))
            yield
        for rows in self._sound(staged.collectives, "collective"):
            timeline.add_collectives(convert(rows, COLLECTIVE))
            timeline.backlog_until = max(timeline.backlog_until, self._links.backlog_end(rows))
            yield
        if not len(timeline.marks):
            self._publish_marks()
        if states_bounds:
            self._widen_to_stated_bounds()
        if len(staged.tasks) or len(staged.collectives):
            timeline.recording, timeline.recorded_until = (NO_TIME, NEVER), NEVER
            timeline.dated, timeline.steps_are_stated = staged.dated, bool(self._stated_steps)
            if not self._stated_steps:
                yield from blind_unexported_steps(self._staging, self._store, self._number)
        if timeline.bounds[0] > timeline.bounds[1] and len(staged.tasks) and not self._store.call_count:
            timeline.bounds = timeline.tasks.extent()  # it has nothing but control tasks
        timeline.launched_until = timeline.started_until = NEVER

    def _sound(self, staged: StagedRows, what: str, is_work: bool = True) -> Iterator[Array]:
        """Batches of the rows that have no bad time. They are empty until all rows have been seen."""
        if not len(staged):
            return
        order = StreamOrder(self._store, self._span, staged.dtype, self._has_steps)
        for rows in self._staging.in_order(staged):
            if staged is self._staged.collectives:
                rows = self._without_bad_tasks(rows)
            if len(rows):
                order.add(rows, self._links.link(rows) if is_work else np.full(len(rows), NEVER))
            if staged is self._staged.tasks:
                is_kernel = flagged(rows, TaskFlag.COMPUTE) & (self._span.faults(rows) == Fault.NONE)
                self._overruns.add_kernels(pick(rows, is_kernel))
            yield rows[:0]
        is_unplaced = False
        for rows, faults in order.judged():
            if is_work and len(long := np.flatnonzero(self._overruns.find(rows) & (faults == Fault.NONE))):
                faults[long[~order.hold_up_their_streams(rows.take(long))]] = Fault.COVERS_STEP
            if faults.any():
                report(self._store, staged, what, rows, faults)
                if is_work:
                    is_unplaced |= self._leave_out(pick(rows, faults != Fault.NONE), faults[faults != Fault.NONE])
                rows = _without_bad_times(rows, faults)
            self._extend_stated_steps(rows)
            yield rows
        if is_unplaced and 0 < len(staged.stray_runs) < MAX_STRAY_RUNS:
            starts, ends = np.array(staged.stray_runs).T
            add_blind_spots(self._timeline, starts, ends, Blindness.BAD_TIME)
        elif is_unplaced:
            blind_everywhere(self._timeline, Blindness.BAD_TIME)

    def _leave_out(self, rows: Array, faults: Array) -> bool:
        """Marks the steps of rows that have a bad time. Returns whether there are some that give no hint of theirs."""
        timeline, self._has_bad_times = self._timeline, True
        is_launched, is_in_step = rows["launch"] != NO_TIME, (rows["step"] >= 0) & self._staged.steps_are_stated
        if rows.dtype == STAGED_TASK:
            bad = convert(pick(rows, flagged(rows, TaskFlag.COLLECTIVE) & (faults != Fault.BAD_LAUNCH)), _BAD_TASK)
            bad["stated_end"], bad["end"] = bad["end"].copy(), bad["start"]
            self._bad_collectives.append(bad)
        lost = convert(pick(rows, is_launched & (faults != Fault.BAD_LAUNCH)), TASK)
        lost["start"] = lost["end"] = lost["launch"]
        timeline.lost.append(lost)
        self._damaged_steps.update(rows["step"][is_in_step].tolist())
        if not self._has_steps:
            blind_everywhere(timeline, Blindness.NEVER_ENDED if faults[0] == Fault.NO_END else Blindness.BAD_TIME)
            return False
        # A task that seems to start before its launch may be right, and the launch wrong.
        has_start = (faults >= Fault.BEFORE_LAUNCH) & ~is_in_step
        for cause, chosen in (
            (Blindness.NEVER_ENDED, has_start & (faults == Fault.NO_END)),
            (Blindness.BAD_TIME, has_start & (faults != Fault.NO_END)),
        ):
            add_blind_spots(timeline, rows["start"][chosen], rows["start"][chosen] + 2, cause)
        return not (has_start | is_launched | is_in_step).all()

    def _without_bad_tasks(self, collectives: Array) -> Array:
        if not len(self._bad_collectives):
            return collectives
        is_bad = collectives["start"] == NO_TIME
        for tasks in self._bad_collectives.overlapping(int(collectives["start"][0]), int(collectives["start"][-1])):
            is_bad |= np.isin(collectives["start"], tasks["start"]) & np.isin(collectives["end"], tasks["stated_end"])
        return pick(collectives, ~is_bad)

    def _extend_stated_steps(self, rows: Array) -> None:
        for step, members in groups(rows["step"]) if self._staged.steps_are_stated else ():
            if step >= 0:
                low, high = self._stated_steps.get(step, (NEVER, NO_TIME))
                starts, ends = rows["start"][members], rows["end"][members]
                self._stated_steps[step] = int(starts.min(initial=low)), int(ends.max(initial=high))

    def _publish_marks(self) -> None:
        staged = self._staged.marks
        if self._stated_steps:
            marks = self._stated_marks()
            is_damaged = np.isin(marks["number"], list(self._damaged_steps))
        else:
            marks = join(self._staging.in_order(staged), MARK)
            marks, is_damaged = repair_marks(self._store, self._span, staged, marks)
        marks["index"] = np.arange(len(marks))
        self._timeline.marks.append(marks)
        middles = (marks["start"] + (marks["end"] - marks["start"]) // 2)[is_damaged]
        add_blind_spots(self._timeline, middles, middles, Blindness.BAD_TIME)

    def _stated_marks(self) -> Array:
        """A step reaches from its first row to its last. The vendor's Preparing says how much earlier it began."""
        preparing, marks = self._staging.preparing, np.zeros(len(self._stated_steps), MARK)
        marks["number"] = list(self._stated_steps)
        marks["start"], marks["end"] = np.array(list(self._stated_steps.values())).T
        marks["start"] -= [preparing.get((self._number, n), preparing.get((-1, n), 0)) for n in self._stated_steps]
        return marks.take(np.argsort(marks["start"], kind="stable"))

    def _widen_to_stated_bounds(self) -> None:
        """The vendor's Overlap Analysis repeats any bad time of its tasks."""
        (low, high), timeline = self._staged.bounds, self._timeline
        if not self._has_bad_times and high <= self._span.end + SAME_START_NS:
            timeline.bounds = min(timeline.bounds[0], low), max(timeline.bounds[1], high)

    def _describe(self, tasks: Array) -> None:
        if not (len(self._descriptions) and len(tasks)):
            return
        low, high = int(tasks["start"][0]), int(tasks["start"][-1])
        known = self._descriptions.between(low - SAME_START_NS, high + SAME_START_NS)
        kernels = np.flatnonzero(flagged(tasks, TaskFlag.KERNEL))
        found = same_start(known, tasks.take(kernels))
        for column in ("op_type", "type", "detail"):
            tasks[column][kernels[found >= 0]] = known[column][found[found >= 0]]


def _without_bad_times(rows: Array, faults: Array) -> Array:
    """A row whose launch has the bad time stays, without that launch."""
    rows, has_bad_launch = rows.copy(), faults == Fault.BAD_LAUNCH
    rows["launch"][has_bad_launch] = rows["call"][has_bad_launch] = NO_TIME
    rows["flags"][has_bad_launch] &= ~np.uint16(TaskFlag.LINKED)
    return pick(rows, (faults == Fault.NONE) | has_bad_launch)
