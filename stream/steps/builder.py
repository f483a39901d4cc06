"""Turns marks into steps, each of them once, as soon as nothing that is still to come can change it."""

from collections.abc import Iterator

import numpy as np

from ..columns.rows import MILLISECOND, NEVER, NO_TIME, Array, Blindness, columns, convert, leading
from ..columns.table import BLOCK_ROWS, Table
from ..results import PHASES, Finished, Step
from ..store.clock import Clock
from ..store.launch_origins import drained_at
from ..store.store import Store, Timeline
from .phases import Phases, phases
from .step_links import LinkCollector
from .task_assignment import OWNED, Ownership

BATCH_MARKS = 512
BATCH_ROWS = 65_536
BATCH_TEXT_BYTES = 4 << 20  # the links of one step keep the names of its whole batch in memory
MAX_LOST_SHARE = 0.01  # beyond this, phases would be a guess
LAUNCH_MARGIN_NS = MILLISECOND  # how much the clock offset may grow with the next launch

NO_DEVICE = "the capture has no device data"
NO_CLOCK = "op_range counts ticks and the capture has no clock anchor: state the frequency with --counter-mhz"
CUT_SHORT = "the files end before this step's tasks do"
LOST = "tasks were launched that the device's log lacks"
UNNAMED = "kernels ran that the host's records lack"
UNLINKED = "the host's launch records are missing, so waits for peers cannot be told from free time"
NOT_RECORDED = "the device was not being profiled during this step"
DAMAGED = "some of this step's op_range records are damaged"
DAMAGED_EXPORT = "the file has damaged rows, which may have been this step's"
BLINDNESS = {
    Blindness.NOT_EXPORTED: "the export leaves out the device's work in this step",
    Blindness.BAD_TIME: "a record of this step has an impossible time",
    Blindness.LOST_RECORDS: "the device's log lacks records in this step",
    Blindness.NEVER_ENDED: "a task began and has no end record",
}

# What the final files need of a step. `start` and `end` are on the host's clock; device time + `offset` is too.
# A phase is -1 if it is unknown.
STEP = columns(i8="start end number mark_start mark_end offset opening closing tasks " + " ".join(PHASES))


class Steps:
    """The steps of one device, or with no `timeline` those of the host alone."""

    def __init__(self, store: Store, device: int | None, timeline: Timeline | None, keep_links: bool) -> None:
        self.table = Table(store.spool, STEP)
        self.on_device = False
        self._store, self._device, self._timeline, self._keep_links = store, device, timeline, keep_links
        self._end = self._raw_end = timeline.backlog_until if timeline else NO_TIME
        self._offset = 0
        self._had_work = False
        self._tried: object = None

    def close(self, final: bool, on_device: bool = False) -> Iterator[list[Finished]]:
        """Batches of the steps that have become known."""
        self.on_device = on_device
        timeline, store = self._timeline, self._store
        marks = timeline.marks if timeline and on_device else store.marks
        horizons = timeline and (timeline.launched_until, timeline.started_until, store.handoffs_until)
        state = final, len(marks), len(store.receivers), horizons
        while state != self._tried and len(self.table) < len(marks) and (finished := self._close_batch(marks, final)):
            yield finished
        self._tried = state

    def _close_batch(self, all_marks: Table, final: bool) -> list[Finished]:
        marks = all_marks.read(len(self.table), len(self.table) + BATCH_MARKS)
        timeline, owned = self._timeline, np.zeros(len(marks), OWNED)
        clock = Clock(dated=timeline.dated) if timeline and self.on_device else self._store.clock or Clock()
        links = LinkCollector(self._store) if self._keep_links and clock.timed else None
        if timeline:
            marks, until = (self._fitting(marks), None) if self.on_device else self._launched(marks, final)
            if not len(marks):
                return []
            owned = Ownership(self._store, timeline, marks, until, links).totals
        else:
            marks = self._fitting(marks)
            owned = owned[: len(marks)]
        rows = self._place(marks, owned)
        worked = (marks["work_ops"] + owned["work"] + owned["lost"] > 0) | self.on_device
        count = len(marks) - self._is_trailing(all_marks, marks, worked)
        if timeline:
            known_until = np.maximum(
                timeline.started_until + rows["offset"], timeline.launched_until - LAUNCH_MARGIN_NS
            )
            count = min(count, leading(rows["end"] <= known_until))
        if not count:
            return []
        rows, marks, owned = rows[:count], marks[:count], owned[:count]
        steps = self._host_steps(rows, marks, clock)
        for step, end in zip(steps, rows["end"].tolist(), strict=True):
            mark_if_cut(step, end, self._store)
        if timeline:
            self._add_device_figures(timeline, steps, rows, owned)
        for phase in PHASES:
            rows[phase] = [-1 if (ns := getattr(step, f"{phase}_ns")) is None else ns for step in steps]
        self.table.append(rows)
        spans = self._with_idle_before(rows) if self.on_device else rows
        self._end, self._offset, self._had_work = int(rows["end"][-1]), int(rows["offset"][-1]), worked[count - 1]
        with_host = not self.on_device or self._store.is_dated
        kept = links.split(spans, with_host) if links else [None] * count
        return list(map(Finished, steps, kept, (marks["index"] == 0).tolist()))

    def _with_idle_before(self, rows: Array) -> Array:
        """The device's marks leave out the time between two steps, which is where a stall falls."""
        spans = rows.copy()
        spans["start"] = spans["mark_start"] = np.append(
            rows["start"][0] if self._end == NO_TIME else self._end, rows["end"][:-1]
        )
        return spans

    def _fitting(self, marks: Array) -> Array:
        """As many of the marks as can be worked on at once."""
        tables = [self._timeline.tasks] if self._timeline else []
        most = BATCH_ROWS
        if self._keep_links:
            tables.append(self._store.ops)
            affordable = BATCH_TEXT_BYTES * sum(map(len, tables)) // self._store.strings.size
            most = min(most, max(affordable, 2 * BLOCK_ROWS))  # any span may touch two blocks
        for table in tables:
            while len(marks) > 1 and table.most_rows(int(marks["start"][0]), int(marks["end"][-1])) > most:
                marks = marks[: len(marks) // 2]
        return marks

    def _launched(self, marks: Array, final: bool) -> tuple[Array, int]:
        """The marks whose tasks have all ended, and the last of their launches."""
        assert self._timeline
        horizon = min(self._timeline.launched_until, self._store.handoffs_until)
        marks = self._fitting(marks[: leading(marks["end"] < horizon)])
        if not len(marks):
            return marks, NO_TIME
        drained = drained_at(self._store, marks, final)
        count = leading(drained < horizon)
        return marks[:count], int(drained[:count].max(initial=NO_TIME))

    def _place(self, marks: Array, owned: Array) -> Array:
        rows = convert(owned, STEP)
        rows["number"], rows["mark_start"], rows["mark_end"] = marks["number"], marks["start"], marks["end"]
        offset = rows["offset"] = np.maximum.accumulate(np.maximum(owned["lead"], self._offset))
        if self.on_device:
            start, end = marks["start"] + offset, marks["end"] + offset
        else:
            start, end = (
                marks["start"],
                np.maximum(marks["end"], np.where(owned["tasks"], owned["last"] + offset, NO_TIME)),
            )
        rows["end"] = np.maximum.accumulate(np.maximum(end, self._end))
        rows["start"] = np.maximum(start, np.append(self._end, rows["end"][:-1]))
        return rows

    def _is_trailing(self, all_marks: Table, marks: Array, worked: Array) -> bool:
        """Whether the last mark so far is the empty one that stop() closes. It is a step if another one follows."""
        last = marks[-1]
        if worked[-1] or last["index"] < len(all_marks) - 1:
            return False
        if last["index"] == 0:
            return True
        previous = all_marks.read(int(last["index"]) - 1, int(last["index"]))[0]
        is_brief = (last["end"] - last["start"]) * 10 < previous["end"] - previous["start"]
        return bool(is_brief or (worked[-2] if len(marks) > 1 else self._had_work))

    def _host_steps(self, rows: Array, marks: Array, clock: Clock) -> list[Step]:
        columns = (
            *(rows[name] for name in ("number", "start", "end")),
            marks["ops"],
            marks["data_wait"],
            marks["damaged"],
        )
        return [
            Step(
                device=self._device,
                step=number,
                start_ns=start if clock.dated else None,
                duration_ns=end - start if clock.timed else None,
                data_wait_ns=data_wait if clock.timed and data_wait else None,
                host_ops=None if self.on_device else ops,
                complete=not damaged,
                missing=DAMAGED if damaged else NO_CLOCK if not clock.timed else None if self._timeline else NO_DEVICE,
            )
            for number, start, end, ops, data_wait, damaged in zip(*(each.tolist() for each in columns), strict=True)
        ]

    def _add_device_figures(self, timeline: Timeline, steps: list[Step], rows: Array, owned: Array) -> None:
        # A rise of the offset would show the same device time twice. It counts as free instead.
        ends = np.maximum.accumulate(np.maximum(rows["end"] - rows["offset"], self._raw_end))
        starts = np.maximum(rows["start"] - rows["offset"], np.append(self._raw_end, ends[:-1]))
        self._raw_end = int(ends[-1])
        figures = np.column_stack(phases(timeline, starts, ends)).tolist()
        names = OWNED.names or ()
        for step, row, own, found in zip(steps, rows.tolist(), owned.tolist(), figures, strict=True):
            place, totals = dict(zip(STEP.names or (), row, strict=True)), dict(zip(names, own, strict=True))
            killed = timeline.recorded_until != NEVER and not self.on_device
            step.cut_short |= killed and (totals["unfinished"] > 0 or place["mark_end"] > timeline.recorded_until)
            if not (totals["tasks"] or timeline.was_recording(place["mark_start"], place["mark_end"])):
                step.complete, step.missing = False, NOT_RECORDED
            elif cause := blindness(timeline, place["start"] - place["offset"], place["end"] - place["offset"]):
                step.complete, step.missing, step.lost_tasks = False, cause, totals["lost"]
            elif add_phases(step, timeline, Phases(*found), totals):
                step.clock_offset_ns = place["offset"]
                step.preparing_ns = (
                    max(0, totals["first"] + place["offset"] - place["start"]) if totals["tasks"] else None
                )


def blindness(timeline: Timeline, start: int, end: int) -> str | None:
    """Why the device's work is unknown in some part of this time, if it is."""
    for spots in timeline.blind_spots.overlapping(start + 1, end - 1):
        if len(spots):
            return BLINDNESS[Blindness(int(spots["cause"][0]))]
    return None


def mark_if_cut(step: Step, end: int, store: Store) -> None:
    if store.is_damaged:
        step.complete, step.missing = False, DAMAGED_EXPORT
    if end > store.whole_until:
        step.complete, step.cut_short, step.missing = False, True, CUT_SHORT


def hides_collectives(kernels: int, linked: int, unexplained_ns: int, duration_ns: int) -> bool:
    """Only the host's records make tasks a collective. Kernels without a launch show that those are missing."""
    return kernels - linked > MAX_LOST_SHARE * kernels and unexplained_ns > MAX_LOST_SHARE * duration_ns


def add_phases(step: Step, timeline: Timeline, found: Phases, totals: dict[str, int]) -> bool:
    """Fills in what the device did, as far as that can be known. Returns whether the step has phases."""
    step.lost_tasks = totals["lost"]
    if not len(timeline.tasks):
        step.complete, step.missing = False, NO_DEVICE
        return False
    step.kernels, step.linked_kernels = totals["kernels"] + int(found.unlaunched), totals["linked"]
    unfinished = step.cut_short or totals["unfinished"] > 0
    if unfinished or totals["lost"] or found.unnamed:
        step.complete, step.missing = False, CUT_SHORT if unfinished else LOST if totals["lost"] else UNNAMED
    if unfinished or totals["lost"] > MAX_LOST_SHARE * totals["work"]:
        return False
    if hides_collectives(step.kernels, step.linked_kernels, int(found.unexplained), step.duration_ns or 0):
        step.complete, step.missing = False, UNLINKED
        return False
    step.compute_ns, step.communication_ns, step.bubble_ns, step.overlapped_ns = map(int, found[:4])
    step.free_ns = (step.duration_ns or 0) - sum(map(int, found[:3]))
    return True
