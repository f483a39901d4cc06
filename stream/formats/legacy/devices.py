"""Stages the work of a device whose files name ops, and have no launch calls."""

import re
from dataclasses import dataclass, field

import numpy as np

from ...columns.joins import map_distinct
from ...columns.rows import NO_TIME, UNSET, Array, TaskFlag, flagged, pick
from ...store.clock import EARLIEST_NS, Clock
from ..exports.dating import DateVote
from ..file_format import File, Target
from ..staging import STAGED_COLLECTIVE, STAGED_TASK, unlinked
from .findings import kept
from .op_names import is_communication, is_control, short_name, type_in

TICK_NS = 10  # the Ascend 910's counter runs at 100 MHz, and the vendor's GPU tables copy that unit
MAX_TIME = 2**61
COMPUTING = TaskFlag.KERNEL | TaskFlag.COMPUTE | TaskFlag.BOUNDS
AI_CORE, AI_CPU = "AI_CORE", "AI_CPU"


def is_unix(ns: int) -> bool:
    """These files do not name their clock."""
    return ns >= EARLIEST_NS


def note_rank(target: Target, file: File) -> int:
    """Gives the rank or device that a flat file is named after. It is the capture's rank if nothing else says."""
    number = int(re.findall("[0-9]+", short_name(file.name))[-1])
    target.staging.rank = number if target.staging.rank is None else target.staging.rank
    return number


def counter_clock(target: Target, device: int) -> Clock:
    control = target.prof.device_controls.get(device) if target.prof else None
    return control.clock if control and control.clock else Clock(1000 / TICK_NS, dated=False)


def new_tasks(start: Array, end: Array) -> Array:
    tasks = unlinked(STAGED_TASK, len(start))
    tasks["start"], tasks["end"], tasks["task"] = start, end, UNSET
    return tasks


@dataclass
class Coverage:
    """What the files of the capture's devices have given so far."""

    traced_collectives: set[str] = field(default_factory=set)  # short names
    last_step_start: dict[int, int] = field(default_factory=dict)


class Device:
    def __init__(self, target: Target, number: int) -> None:
        target.staging.framework = "mindspore"
        self.number, self.staged = number, target.staging.device(number)
        self.coverage = kept(target.store, Coverage)
        self._target, self._strings = target, target.store.strings
        self._last_end, self._dates = NO_TIME, DateVote()

    def set_clock_by(self, time: int) -> None:
        self._set_dated(is_unix(time))

    def _set_dated(self, is_dated: bool) -> None:
        self.staged.dated = self._target.store.device(self.number).dated = is_dated

    def add_tasks(self, tasks: Array) -> None:
        if len(tasks):
            self._dates.add(tasks["start"])
            self._set_dated(self._dates.is_dated)
            self._last_end = max(self._last_end, int(tasks["end"].max()))
            self.staged.tasks.add(tasks)

    def add_op_runs(self, tasks: Array) -> None:
        """Takes tasks that bear their op's name, and tells computing from communication and waits by it."""
        strings = self._strings
        tasks["flags"] = map_distinct(self._flags, np.uint16, tasks["name"])
        untyped = np.flatnonzero(tasks["op_type"] == 0)
        tasks["op_type"][untyped] = map_distinct(self._type_of, np.uint32, tasks["name"][untyped])
        self.add_tasks(tasks)
        transfers = pick(tasks, flagged(tasks, TaskFlag.COLLECTIVE))
        traced = self.coverage.traced_collectives
        self.add_collectives(
            pick(transfers, map_distinct(lambda name: short_name(strings[name]) not in traced, bool, transfers["name"]))
        )

    def add_collectives(self, runs: Array) -> None:
        """Takes rows with at least `start`, `end`, `name` and `stream`."""
        strings, classifier = self._strings, self._target.store.classifier
        rows = unlinked(STAGED_COLLECTIVE, len(runs))
        for column in {"start", "end", "name", "stream", "launch", "call", "thread"} & set(runs.dtype.names or ()):
            rows[column] = runs[column]
        rows["op_type"] = map_distinct(self._type_of, np.uint32, rows["name"])
        bubble = map_distinct(lambda name: classifier.is_pipeline(strings[name], ""), bool, rows["name"])
        rows["flags"] = bubble * TaskFlag.BUBBLE | (rows["call"] != NO_TIME) * TaskFlag.LINKED
        self.staged.collectives.add(rows)

    def end_log(self) -> None:
        """A task log fills up long before the step trace does. Later steps must not look idle."""
        if NO_TIME < self._last_end < self.coverage.last_step_start.get(self.number, NO_TIME):
            self._target.staging.cut_short(self._last_end)

    def _type_of(self, name: int) -> int:
        return self._strings.intern(type_in(self._strings[name]))

    def _flags(self, name: int) -> int:
        text = self._strings[name]
        return TaskFlag.COLLECTIVE if is_communication(text) else TaskFlag.KERNEL if is_control(text) else COMPUTING
