"""Everything that is known of one capture. Formats write here; links, steps and exporters read."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..columns.rows import (
    BLIND_SPOT,
    COLLECTIVE,
    HANDOFF,
    MARK,
    NEVER,
    NO_TIME,
    OP,
    SPAN,
    TASK,
    TRANSFER,
    Array,
    Blindness,
    OpKind,
    TaskFlag,
    convert,
    flagged,
    pick,
)
from ..columns.scratch import Spool
from ..columns.strings import Strings
from ..columns.table import Spans, Table
from .classifier import Classifier
from .clock import Clock
from .core_counters import Counters
from .memory_tables import Memory
from .problems import Problems


class Timeline:
    """One device's work, in the device's own uncorrected time."""

    def __init__(self, spool: Spool) -> None:
        self.tasks = Table(spool, TASK, "launch")
        self.collectives = Table(spool, COLLECTIVE, "launch")
        self.lost = Table(spool, TASK, "launch")  # launched, but never seen on the device
        self.blind_spots = Table(spool, BLIND_SPOT)  # steps that touch one have no phases
        self.transfers = Table(spool, TRANSFER)
        self.counters = Counters(spool)
        self.dated = True  # false: its times do not count from the Unix epoch
        self.steps_are_stated = False  # `marks` are the framework's steps, as a table numbered its rows
        self.marks = Table(spool, MARK)  # the device's step trace
        self.instants = Table(spool, SPAN)  # mstx on the device; `thread` is the stream
        self.launched_until = NO_TIME  # every task launched before this host time is in the tables
        self.started_until = NO_TIME  # so is all computing and communication that began before this device time
        self.backlog_until = NO_TIME  # the end of the work that was launched before recording began
        self.recorded_until = NEVER  # where the host's records stop, if the capture was cut short
        self.recording = NO_TIME, NEVER  # when the profiler was on, as far as its control files say
        self.bounds = NEVER, NO_TIME  # the window of the vendor's Overlap Analysis
        self.kernels = self.linked_kernels = 0
        self.detailed = False  # kernels have types and shapes, as from Level1 on
        self.pipeline_groups: set[int] = set()  # the names of the groups whose transfers count as bubble
        self.lead = 0  # the most that any task appeared to start before its launch

    def was_recording(self, start: int, end: int) -> bool:
        """At any time from `start` to `end`."""
        return start <= end and start <= self.recording[1] and end >= self.recording[0]

    def add_tasks(self, tasks: Array) -> None:
        self.tasks.append(tasks)
        self._widen(pick(tasks, flagged(tasks, TaskFlag.BOUNDS)))
        computes = flagged(tasks, TaskFlag.COMPUTE)
        self.kernels += int(computes.sum())
        self.linked_kernels += int((computes & flagged(tasks, TaskFlag.LINKED)).sum())
        self.detailed |= bool(tasks["op_type"].any())
        self.lead = max(self.lead, int(lead_of(tasks).max(initial=0)))

    def add_collectives(self, collectives: Array) -> None:
        self.collectives.append(collectives)
        self._widen(collectives)
        self.pipeline_groups.update(collectives["group"][flagged(collectives, TaskFlag.BUBBLE)].tolist())

    def add_blind_spot(self, start: int, end: int, cause: Blindness) -> None:
        """Records that what the device did from `start` to `end` cannot be known."""
        self.blind_spots.append(np.array([(start, end, cause)], BLIND_SPOT))

    def _widen(self, rows: Array) -> None:
        self.bounds = int(rows["start"].min(initial=self.bounds[0])), int(rows["end"].max(initial=self.bounds[1]))


def lead_of(tasks: Array) -> Array:
    return np.where(flagged(tasks, TaskFlag.LINKED), tasks["launch"] - tasks["start"], 0)


@dataclass
class Dialect:
    """Words that differ between the vendor's releases. An exported capture's tables keep its own."""

    blocks: str = "Block Num"
    collective_core: str = "COMMUNICATION"
    is_gpu: bool = False


class Store:
    def __init__(self, spool: Spool, classifier: Classifier | None = None) -> None:
        self.spool, self.classifier = spool, classifier or Classifier()
        self.strings = Strings(spool)
        self.problems = Problems()
        self.records: Counter[str] = Counter()  # by format
        self.clock: Clock | None = None  # the framework's
        self.ops = Table(spool, OP)
        self.queue_ops = Table(spool, OP)  # torch's enqueue and dequeue ranges
        self.pauses = Table(spool, OP)  # garbage collections
        self.frames = Table(spool, OP)  # torch's Python stack, which lands at stop and so has no part in steps
        self.dialect = Dialect()
        self.has_one_clock = False  # the framework's times and the device's have no date, but come from one file
        self.is_damaged = False  # an unsorted file lost rows, which may be any step's
        self.memory = Memory(spool)
        self.extras: dict[str, object] = {}  # by format: small findings that only one table needs
        self.whole_until = NEVER  # an unsorted file was cut short, so any row from this time on may be missing
        self.cpu_kernels = Table(spool, SPAN)
        self.annotations = Table(spool, SPAN)  # mstx on the host
        self.marks = Table(spool, MARK)
        self.senders = Table(spool, HANDOFF, "flow")
        self.receivers = Table(spool, HANDOFF, "flow")
        self.handoffs_until = NEVER  # every hand-off that began before this is in `senders`
        self.devices: dict[int, Timeline] = {}
        # CANN's calls, as `Table.in_order` gives rows. They are named on demand, because names land after the calls.
        self.calls: Callable[[Spans | None], Iterator[Array]] = lambda _: iter(())
        self.call_count = 0
        self.call_extent = NEVER, NO_TIME  # of exported calls
        self.host_ops = 0
        self._first_unmarked = 0
        self._holes = np.zeros(0, np.int64)  # since the last mark

    @property
    def is_dated(self) -> bool:
        """Whether the framework's times count from the Unix epoch."""
        return self.clock is not None and self.clock.dated

    def is_aligned(self, timeline: Timeline) -> bool:
        """Whether the framework's times can be set against this device's."""
        return (self.is_dated and timeline.dated) or self.has_one_clock

    def device(self, number: int) -> Timeline:
        if number not in self.devices:
            self.devices[number] = Timeline(self.spool)
        return self.devices[number]

    def add_ops(self, ops: Array, holes: Array) -> None:
        """Takes op_range's records in file order, in which a mark follows the ranges of its step.

        `holes` are the places before which records were lost.
        """
        self._holes = np.append(self._holes[:1], holes + len(self.ops))
        self._add_marks(ops)
        self.ops.append(ops)
        self.add_handoffs(ops)
        self.host_ops += int((ops["kind"] < OpKind.MARK).sum())

    def add_handoffs(self, ops: Array) -> None:
        flows = pick(ops, ops["flow"] >= 0)
        sends = (flows["kind"] == OpKind.SEND) | (flows["kind"] == OpKind.ENQUEUE)
        handoffs = convert(flows, HANDOFF)
        self.senders.append(pick(handoffs, sends))
        self.receivers.append(pick(handoffs, ~sends))

    def _add_marks(self, ops: Array) -> None:
        places = np.flatnonzero(ops["kind"] == OpKind.MARK)
        if not len(places):
            return
        marks = convert(ops.take(places), MARK)
        marks["index"] = len(self.marks) + np.arange(len(marks))
        for earlier in self.ops.blocks(self._first_unmarked):
            _count_ops(marks, earlier, np.zeros(len(earlier), np.intp))
        _count_ops(marks, ops[: places[-1]], np.searchsorted(places, np.arange(places[-1])))
        following = np.searchsorted(places + len(self.ops), self._holes)
        marks["damaged"][following[following < len(marks)]] = True
        self._holes = self._holes[following == len(marks)]
        self.marks.append(marks)
        self._first_unmarked = len(self.ops) + int(places[-1]) + 1


def _count_ops(marks: Array, ops: Array, following_mark: Array) -> None:
    inside = (ops["start"] >= marks["start"][following_mark]) & (ops["start"] <= marks["end"][following_mark])
    kind = ops["kind"]
    marks["ops"] += np.bincount(following_mark[inside & (kind < OpKind.MARK)], minlength=len(marks))
    marks["work_ops"] += np.bincount(following_mark[inside & (kind <= OpKind.LAUNCH)], minlength=len(marks))
    waits = inside & (kind == OpKind.DATA_WAIT)
    np.add.at(marks["data_wait"], following_mark[waits], ops["end"][waits] - ops["start"][waits])
