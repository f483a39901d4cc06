"""Moves staged rows to the store in time order, linked to their launches, as the raw readers would have left them."""

from collections.abc import Iterator

import numpy as np

from ...columns.external_sort import Sorter
from ...columns.joins import map_distinct, nearest_start
from ...columns.rows import (
    COLLECTIVE,
    NEVER,
    NO_TIME,
    SPAN,
    TASK,
    UNSET,
    Array,
    OpKind,
    TaskFlag,
    columns,
    convert,
    flagged,
    pick,
)
from ...columns.table import Table
from ...store.clock import Clock
from ...store.core_counters import SAME_START_NS, same_start
from ...store.store import Store, Timeline
from ..staging import ARROW, ON_COLLECTIVES, StagedDevice, Staging

_LAUNCH = columns(i8="start end call", u4="lane thread")  # of whatever starts then in that lane


def publish(staging: Staging, store: Store) -> Iterator[None]:
    yield from _publish_host(staging, store)
    calls, by_link = Table(store.spool, SPAN), Sorter(store.spool, ARROW, "link")
    for rows in in_order(staging.calls, staging):
        calls.append(convert(rows, SPAN))
        by_link.add(convert(pick(rows, rows["link"] >= 0), ARROW))
        yield
    if len(calls):
        store.calls = lambda spans: calls.in_order(spans=spans)
        store.call_count, store.call_extent = len(calls), calls.extent()
    # At Level0 torch_npu drops the calls from its trace, and leaves only the arrows that start in them.
    launches = Table(store.spool, ARROW, "link")
    yield from _fill(launches, by_link if len(by_link) else staging.arrows)
    for number, device in sorted(staging.devices.items()):
        if len(device.tasks) or len(device.collectives) or len(device.marks):
            yield from _Device(staging, store, device, store.device(number), launches, not len(by_link)).publish()
    store.whole_until, store.is_damaged = staging.whole_until, staging.is_damaged or bool(staging.dropped)


def _fill(table: Table, sorter: Sorter) -> Iterator[None]:
    for rows in sorter.batches():
        table.append(rows)
        yield


def in_order(sorter: Sorter, staging: Staging) -> Iterator[Array]:
    """Each row once, though several files had it."""
    for rows in sorter.batches():
        yield _distinct(rows) if staging.may_repeat else rows


def _distinct(rows: Array) -> Array:
    if (rows["start"][1:] != rows["start"][:-1]).all():
        return rows
    keys = [
        rows[name]
        for name in ("start", "end", "thread", "stream", "task", "context")
        if name in (rows.dtype.names or ())
    ]
    return rows.take(
        np.sort(np.unique(np.column_stack([key.astype(np.int64) for key in keys]), axis=0, return_index=True)[1])
    )


def _publish_host(staging: Staging, store: Store) -> Iterator[None]:
    for marks in () if staging.has_marks or len(store.marks) else staging.spare_marks.batches():
        staging.ops.add(marks)
    if len(staging.ops) and not len(store.ops):
        store.clock, store.has_one_clock = Clock(dated=staging.ops_are_dated), not staging.ops_are_dated
    handoffs, last_mark = Table(store.spool, ARROW), NO_TIME
    yield from _fill(handoffs, staging.handoffs)
    # Dated ranges cannot be set among ticks that have no anchor.
    for ops in staging.ops.batches() if store.is_dated or store.has_one_clock else ():
        # Of ranges that end together the outer one, such as a step's mark, is written last.
        ops = ops.take(np.lexsort((ops["kind"] == OpKind.MARK, -ops["start"], ops["end"])))
        for place in np.flatnonzero(ops["kind"] == OpKind.MARK).tolist():
            if ops["start"][place] <= last_mark:
                ops["kind"][place] = OpKind.IDLE
            last_mark = max(last_mark, int(ops["start"][place]))
        if len(handoffs):
            ends = handoffs.containing(ops["start"])
            found = nearest_start(ends["thread"], ends["start"], ops["thread"], ops["start"], 0)
            receives = (found >= 0) & (ops["kind"] != OpKind.SEND)
            ops["flow"][receives] = ends["link"][found[receives]]
        store.add_ops(ops, np.zeros(0, np.int64))
        yield
    for ops in staging.queue_ops.batches():
        store.queue_ops.append(ops)
        store.add_handoffs(ops)
        yield
    yield from _fill(store.cpu_kernels, staging.cpu_kernels)


class _Device:
    def __init__(
        self, staging: Staging, store: Store, staged: StagedDevice, timeline: Timeline, launches: Table, by_arrows: bool
    ) -> None:
        self._staging, self._store, self._staged, self._timeline = staging, store, staged, timeline
        self._launches, self._by_arrows = launches, by_arrows
        self._arrows, self._descriptions = Table(store.spool, _LAUNCH), Table(store.spool, TASK)
        self._executions = Table(store.spool, TASK)
        self._executions_from = NO_TIME  # the start of the last one that was needed

    def publish(self) -> Iterator[None]:
        staged, timeline = self._staged, self._timeline
        yield from _fill(self._descriptions, staged.descriptions)
        yield from self._follow_arrows()
        for tasks in in_order(staged.tasks, self._staging):
            self._link(tasks, tasks["stream"])
            self._describe(tasks)
            executions = pick(
                tasks, map_distinct(lambda n: self._store.strings[n] == "MODEL_EXECUTE", bool, tasks["name"])
            )
            self._executions.append(convert(executions, TASK))
            self._follow_replays(tasks)
            timeline.add_tasks(convert(tasks, TASK))
            yield
        self._executions_from = NO_TIME
        for rows in in_order(staged.collectives, self._staging):
            self._link(rows, rows["stream"] | np.uint32(ON_COLLECTIVES))
            self._follow_replays(rows)
            timeline.add_collectives(convert(rows, COLLECTIVE))
            yield
        for marks in in_order(staged.marks, self._staging) if not len(timeline.marks) else ():
            marks["index"] = len(timeline.marks) + np.arange(len(marks))
            timeline.marks.append(marks)
        if staged.bounds[0] < staged.bounds[1]:
            timeline.bounds = min(timeline.bounds[0], staged.bounds[0]), max(timeline.bounds[1], staged.bounds[1])
        if len(staged.tasks) or len(staged.collectives):
            timeline.recording, timeline.recorded_until = (NO_TIME, NEVER), NEVER
            timeline.dated, timeline.steps_are_stated = staged.dated, staged.steps_are_stated
        timeline.launched_until = timeline.started_until = NEVER

    def _launches_of(self, links: Array) -> tuple[Array, Array]:
        """The places of the links that have a launch, and those launches."""
        launches = self._launches.containing(links[links >= 0], "link")
        found = launches["link"].searchsorted(links)
        linked = np.flatnonzero((links >= 0) & (np.append(launches["link"], -1)[found] == links))
        return linked, launches.take(found[linked])

    def _follow_arrows(self) -> Iterator[None]:
        by_start = Sorter(self._store.spool, _LAUNCH)
        for ends in self._staged.arrows.batches() if self._by_arrows else ():
            linked, launches = self._launches_of(ends["link"])
            rows = convert(ends.take(linked), _LAUNCH)
            rows["lane"], rows["thread"], rows["call"] = rows["thread"], launches["thread"], launches["start"]
            by_start.add(rows)
            yield
        yield from _fill(self._arrows, by_start)

    def _link(self, rows: Array, lanes: Array) -> None:
        if not len(self._launches):
            return
        if self._by_arrows:
            arrows = self._arrows.between(int(rows["start"][0]), int(rows["start"][-1]))
            found = nearest_start(arrows["lane"], arrows["start"], lanes, rows["start"], 0)
            linked, launches = np.flatnonzero(found >= 0), arrows.take(found[found >= 0])
        else:
            linked, launches = self._launches_of(rows["link"])
            # CUDA numbers its calls in order.
            if self._store.dialect.is_gpu:
                earlier = rows["end"][(rows["link"] > 0) & (rows["link"] < self._launches.extent("link")[0])]
                self._timeline.backlog_until = int(earlier.max(initial=self._timeline.backlog_until))
        rows["launch"][linked] = rows["call"][linked] = launches["call" if self._by_arrows else "start"]
        rows["thread"][linked] = launches["thread"]
        rows["flags"][linked] |= TaskFlag.LINKED

    def _describe(self, tasks: Array) -> None:
        if not len(self._descriptions):
            return
        low, high = int(tasks["start"][0]), int(tasks["start"][-1])
        known = self._descriptions.between(low - SAME_START_NS, high + SAME_START_NS)
        kernels = np.flatnonzero(flagged(tasks, TaskFlag.KERNEL))
        found = same_start(known, tasks.take(kernels))
        for column in ("op_type", "type", "detail"):
            tasks[column][kernels[found >= 0]] = known[column][found[found >= 0]]

    def _follow_replays(self, rows: Array) -> None:
        """A graph's tasks are linked to the calls that built it, but it is each execution that asks for them."""
        in_graph = np.flatnonzero(rows["model"] != UNSET)
        if not (len(in_graph) and len(self._executions)):
            return
        starts = rows["start"][in_graph]
        executions = self._executions.between(self._executions_from, int(starts[-1]))
        found = executions["start"].searchsorted(starts, "right") - 1
        self._executions_from = int(executions["start"].max(initial=self._executions_from))
        in_graph, executions = in_graph[found >= 0], executions.take(found[found >= 0])
        for column in ("launch", "call", "thread"):
            rows[column][in_graph] = executions[column]
        rows["flags"][in_graph] = (
            rows["flags"][in_graph] & ~np.uint16(TaskFlag.LINKED) | executions["flags"] & TaskFlag.LINKED
        )
