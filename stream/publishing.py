"""Moves staged rows to the store in time order, linked to their launches, as the raw readers would have left them."""

from collections.abc import Iterator

import numpy as np

from .clock import Clock
from .columns import (
    COLLECTIVE,
    NEVER,
    NO_TIME,
    SPAN,
    TASK,
    UNSET,
    Array,
    OpKind,
    TaskFlag,
    column_at,
    convert,
    flagged,
    join,
    pick,
)
from .counters import SAME_START_NS
from .joins import Keyed, map_distinct
from .sorter import Sorter
from .staging import ARROW, StagedDevice, Staging
from .store import Store, Timeline
from .table import Table


def publish(staging: Staging, store: Store) -> Iterator[None]:
    yield from _publish_host(staging, store)
    calls, by_link, arrows = (
        Table(store.spool, SPAN),
        Sorter(store.spool, ARROW, "link"),
        Table(store.spool, ARROW, "link"),
    )
    for rows in _ordered(staging.calls, staging):
        calls.append(convert(rows, SPAN))
        by_link.add(convert(pick(rows, rows["link"] >= 0), ARROW))
        yield
    if len(calls):
        store.calls, store.call_count, store.call_extent = calls.in_order, len(calls), calls.extent()
    # Below Level1, torch_npu drops the calls from its trace, and leaves only the arrows that start in them.
    for rows in (by_link if len(by_link) else staging.arrows).batches():
        arrows.append(rows)
        yield
    for number, device in sorted(staging.devices.items()):
        if len(device.tasks) or len(device.collectives) or len(device.marks):
            yield from _Device(staging, store, device, store.device(number), arrows, not len(by_link)).publish()
    store.whole_until = staging.whole_until


def _ordered(sorter: Sorter, staging: Staging) -> Iterator[Array]:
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
    if len(staging.ops) and not len(store.ops):
        store.clock = Clock()
    # Dated ranges cannot be set among ticks that have no anchor.
    last_mark = NO_TIME
    for ops in staging.ops.batches() if store.is_dated else ():
        # Of ranges that end together the outer one, such as a step's mark, is written last.
        ops = ops.take(np.lexsort((ops["kind"] == OpKind.MARK, -ops["start"], ops["end"])))
        for place in np.flatnonzero(ops["kind"] == OpKind.MARK).tolist():
            if ops["start"][place] <= last_mark:
                ops["kind"][place] = OpKind.IDLE
            last_mark = max(last_mark, int(ops["start"][place]))
        store.add_ops(ops, np.zeros(0, np.int64))
        yield
    for ops in staging.queue_ops.batches():
        store.queue_ops.append(ops)
        store.add_handoffs(ops)
        yield
    for rows in staging.cpu_kernels.batches():
        store.cpu_kernels.append(rows)
        yield


class _Device:
    def __init__(
        self, staging: Staging, store: Store, staged: StagedDevice, timeline: Timeline, launches: Table, by_arrows: bool
    ) -> None:
        self._staging, self._store, self._staged, self._timeline = staging, store, staged, timeline
        self._launches, self._by_arrows = launches, by_arrows
        self._arrows, self._descriptions = Table(store.spool, ARROW), Table(store.spool, TASK)
        self._executions = Table(store.spool, TASK)
        self._last_execution = np.zeros(0, TASK)

    def publish(self) -> Iterator[None]:
        staged, timeline = self._staged, self._timeline
        for table, sorter in ((self._arrows, staged.arrows), (self._descriptions, staged.descriptions)):
            for rows in sorter.batches():
                table.append(rows)
                yield
        for tasks in _ordered(staged.tasks, self._staging):
            self._link(tasks, tasks["stream"])
            self._describe(tasks)
            executions = pick(
                tasks, map_distinct(lambda n: self._store.strings[n] == "MODEL_EXECUTE", bool, tasks["name"])
            )
            self._executions.append(convert(executions, TASK))
            self._follow_replays(tasks)
            timeline.add_tasks(convert(tasks, TASK))
            yield
        for rows in _ordered(staged.collectives, self._staging):
            self._link(rows, rows["stream"] | np.uint32(1 << 31))
            self._follow_replays(rows)
            timeline.add_collectives(convert(rows, COLLECTIVE))
            yield
        for marks in _ordered(staged.marks, self._staging) if not len(timeline.marks) else ():
            marks["index"] = len(timeline.marks) + np.arange(len(marks))
            timeline.marks.append(marks)
        if staged.bounds[0] < staged.bounds[1]:
            timeline.bounds = min(timeline.bounds[0], staged.bounds[0]), max(timeline.bounds[1], staged.bounds[1])
        if len(staged.tasks) or len(staged.collectives):
            timeline.recording, timeline.recorded_until = (NO_TIME, NEVER), NEVER
            timeline.dated, timeline.steps_are_stated = staged.dated, staged.steps_are_stated
        timeline.launched_until = timeline.started_until = NEVER

    def _link(self, rows: Array, lanes: Array) -> None:
        if not len(self._launches):
            return
        links = rows["link"]
        if self._by_arrows:
            arrows = self._arrows.between(int(rows["start"][0]), int(rows["start"][-1]))
            found = Keyed(arrows["thread"], arrows["start"]).latest(lanes, rows["start"])
            links = np.where(
                column_at(arrows, "start", found, NO_TIME) == rows["start"], column_at(arrows, "link", found, -1), -1
            )
        calls = self._launches.containing(links[links >= 0], "link")
        found = calls["link"].searchsorted(links)
        linked = np.flatnonzero((links >= 0) & (np.append(calls["link"], -1)[found] == links))
        calls = calls.take(found[linked])
        rows["launch"][linked] = rows["call"][linked] = calls["start"]
        rows["thread"][linked] = calls["thread"]
        rows["flags"][linked] |= TaskFlag.LINKED

    def _describe(self, tasks: Array) -> None:
        if not len(self._descriptions):
            return
        known = self._descriptions.between(
            int(tasks["start"][0]) - SAME_START_NS, int(tasks["start"][-1]) + SAME_START_NS
        )
        kernels = np.flatnonzero(flagged(tasks, TaskFlag.KERNEL))
        own = tasks.take(kernels)
        keys = (each["stream"].astype(np.int64) << 32 | each["task"] for each in (known, own))
        found = Keyed(next(keys), known["start"]).earliest(next(keys), own["start"] - SAME_START_NS)
        same = column_at(known, "start", found, NEVER) <= own["start"] + SAME_START_NS
        for column in ("op_type", "type", "detail"):
            tasks[column][kernels[same]] = known[column][found[same]]

    def _follow_replays(self, rows: Array) -> None:
        """A graph's tasks are linked to the calls that built it, but it is each execution that asks for them."""
        in_graph = np.flatnonzero(rows["model"] != UNSET)
        if not (len(in_graph) and len(self._executions)):
            return
        starts = rows["start"][in_graph]
        earlier = (
            self._last_execution
            if len(self._last_execution) and self._last_execution["start"][0] <= starts[0]
            else None
        )
        low = NO_TIME if earlier is None else int(earlier["start"][0])
        executions = join((self._executions.between(low, int(starts[-1])),), TASK)
        found = executions["start"].searchsorted(starts, "right") - 1
        self._last_execution = executions[-1:]
        in_graph, executions = in_graph[found >= 0], executions.take(found[found >= 0])
        for column in ("launch", "call", "thread"):
            rows[column][in_graph] = executions[column]
        rows["flags"][in_graph] = (
            rows["flags"][in_graph] & ~np.uint16(TaskFlag.LINKED) | executions["flags"] & TaskFlag.LINKED
        )
