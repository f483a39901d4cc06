"""DATA_PREPROCESS.AICPU: the ops that ran on an old device's AI CPUs, as text or as records."""

import re
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from ...columns.rows import NO_TIME, Array, column_at
from ...store.clock import Clock
from ...store.problems import Damage
from ..common.sliced_files import SUFFIX, Slices, streams
from ..file_format import File, Target
from ..msprof.records import layout
from .descriptions import Descriptions
from .devices import AI_CPU, COMPUTING, Device, counter_clock, new_tasks
from .findings import found
from .op_names import short_name, type_in
from .task_ids import TaskIds

FILES = rf"DATA_PREPROCESS\.(?:dev\.)?AICPU{SUFFIX}"
AI_CPU_STREAM = 0  # as in the vendor's timeline: only records state one

_RECORD = layout(
    128,
    magic=(0, "<u2"),
    stream=(4, "<u2"),
    task=(6, "<u2"),
    start_us=(8, "<i8"),
    start=(16, "<i8"),
    end_us=(48, "<i8"),
    end=(56, "<i8"),
    dispatch_us=(108, "<u4"),
    total_us=(112, "<u4"),
)
_N = "([0-9]{1,17})"
# Each op has two lines. One release misspells `start`, and only later ones add the counter to the microseconds.
_NODE = re.compile(rf"Node:([^,]+), *Run s?tart:{_N}(?: {_N})?,.*Run end:{_N}(?: {_N})?")
_THREAD = re.compile(rf"tickBeforeRun={_N}, *tickAfterRun={_N}, *dispatchTime={_N} us, *totalTime={_N} us")


class Figures(NamedTuple):
    """A run's cells in aicpu_intermediate, which are kept as its details. Durations are ms, and moments us."""

    serial_number: int
    total_time: float
    dispatch_time: float
    execution_time: float
    run_start: float
    run_end: float


def add_runs(target: Target, device: Device, tasks: Array, names: list[str], figures: list[Figures]) -> None:
    strings = target.store.strings
    tasks["name"] = list(map(strings.intern, names))
    tasks["op_type"] = [strings.intern(type_in(name)) for name in names]
    tasks["detail"] = [strings.intern_object(each._asdict()) for each in figures]
    tasks["type"], tasks["flags"] = strings.intern(AI_CPU), COMPUTING
    device.add_tasks(tasks)


def read_ai_cpu(target: Target, files: list[File]) -> Iterator[None]:
    has_tasks = any(len(device.tasks) for device in target.store.devices.values())
    has_tasks |= any(len(device.tasks) for device in target.staging.devices.values())
    if has_tasks and not found(target.store, Descriptions):
        return  # later task logs, and exports, have these runs themselves
    for stream in streams(target, files):
        reader = _Reader(target, stream, counter_clock(target, stream.device))
        yield from reader.read_records() if stream.is_binary() else reader.read_text()
        if not has_tasks and len(target.staging.device(stream.device).tasks):
            target.staging.cut_short(None)  # the AI Cores' time would pass for free time


class _Reader:
    def __init__(self, target: Target, stream: Slices, clock: Clock) -> None:
        self._target, self._stream, self._clock = target, stream, clock
        self._device = Device(target, stream.device)
        self._serials = count(1)

    def read_records(self) -> Iterator[None]:
        ids, strings = TaskIds(self._target, self._stream.device), self._target.store.strings
        for records in self._stream.records(_RECORD):
            described = column_at(ids.known, "name", ids.find(records["stream"], records["task"]), 0).tolist()
            names = [
                short_name(strings[name]) or f"{stream}_{task}"
                for name, (stream, task) in zip(described, records[["stream", "task"]].tolist(), strict=True)
            ]
            self._add(records, names, records["start"] / 100, records["end"] / 100)
            yield

    def read_text(self) -> Iterator[None]:
        node: re.Match[str] | None = None
        for entries in self._stream.entries():
            rows, names, shown = [], [], []
            for entry in entries:
                earlier, node, thread = node, _NODE.search(entry.text), _THREAD.search(entry.text)
                if not (node or thread):
                    self._stream.reject(entry, "an AI CPU's Node or Thread line")
                elif earlier and thread:
                    name, start_us, start, end_us, end = earlier.groups()
                    ticks = (start, end) if start and end else thread.group(1, 2)
                    times = map(int, (start_us, ticks[0], end_us, ticks[1]))
                    rows.append((0, AI_CPU_STREAM, 0, *times, *(int(us) & 0xFFFFFFFF for us in thread.group(3, 4))))
                    names.append(type_in(name))
                    shown.append((int(start) / 100, int(end) / 100) if start and end else (int(start_us), int(end_us)))
            self._add(np.array(rows, _RECORD), names, *np.array(shown).reshape(-1, 2).T)
            yield

    def _add(self, records: Array, names: list[str], shown_start: Array, shown_end: Array) -> None:
        clock = self._clock
        start, end = records["start"], records["end"]
        sound = clock.plausible(start) & clock.plausible(end) & (start <= end)
        if bad := int((~sound).sum()):
            cause = f"the run of {names[int(sound.argmin())][:60]} has no plausible start and end"
            self._target.report(self._stream.files[min(self._stream.files)].name, 0, cause, Damage.BAD_TIME, bad)
        # A bad run stays, without times, so that its step does not look idle.
        tasks = new_tasks(*(np.where(sound, clock.to_ns(ticks * sound), NO_TIME) for ticks in (start, end)))
        tasks["stream"], tasks["task"] = records["stream"], records["task"]
        microseconds = records["total_us"], records["dispatch_us"], records["end_us"] - records["start_us"]
        cells = (column.tolist() for column in (*(us / 1000 for us in microseconds), shown_start, shown_end))
        figures = [Figures(next(self._serials), *row) for row in zip(*cells, strict=True)]
        add_runs(self._target, self._device, tasks, names, figures)
