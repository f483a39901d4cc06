"""The layers of one device, moved onto the host's clock so that no launch arrow points backward."""

from collections.abc import Iterator
from itertools import repeat

import msgspec
import numpy as np

from ...stream.columns import NEVER, NO_TIME, Array, TaskFlag, column_at, flagged
from ...stream.joins import groups
from ...stream.links import launching_ops
from ...stream.results import PHASES
from ...stream.store import Store, Timeline, lead_of
from ...stream.table import Table
from ..overlap import TRACKS, overlap_tracks
from .events import Process
from .host_layers import annotations, stored_args
from .scopes import Scopes


class _TaskArgs(msgspec.Struct, gc=False, omit_defaults=True):
    model: int = msgspec.field(name="Model Id")
    type: str = msgspec.field(name="Task Type")
    stream: int = msgspec.field(name="Physic Stream Id")
    task: int = msgspec.field(name="Task Id")
    context: int = msgspec.field(name="Subtask Id")
    mindspore_op: str = ""
    torch_op: str = ""


class DeviceLayers:
    """`framework` is None if its times cannot be set against the device's."""

    def __init__(
        self, store: Store, timeline: Timeline, steps: Table, cann: Process, framework: Process | None, is_torch: bool
    ) -> None:
        self._store, self._timeline, self._steps = store, timeline, steps
        self._cann, self._framework, self._is_torch = cann, framework, is_torch
        rows = steps.between(NO_TIME, NEVER)
        self._step_ends = np.maximum.accumulate(rows["end"] - rows["offset"])
        self._offsets = np.append(rows["offset"], 0)

    def measure(self) -> Iterator[None]:
        """Finds the clock offset between each two step ends. Tasks outside the steps may need more than those did."""
        for tasks in self._timeline.tasks.blocks() if self._timeline.lead else ():
            np.maximum.at(self._offsets, self._step_ends.searchsorted(tasks["start"], "right"), lead_of(tasks))
            yield
        self._offsets = np.maximum.accumulate(self._offsets)

    def hardware(self, process: Process, scopes: Scopes) -> Iterator[None]:
        texts = self._store.strings.texts
        for tasks in map(self._shifted, self._timeline.tasks.in_order()):
            ops, op = self._ops(tasks)
            op_names = column_at(ops, "name", op, 0)
            identities = tasks["model"], texts(tasks["type"]), tasks["stream"], tasks["task"], tasks["context"]
            named = [repeat("")] * self._is_torch + [texts(op_names).tolist()]
            args = map(_TaskArgs, *(column.tolist() for column in identities), *named)
            tids = process.slices(
                "Stream {}", tasks["stream"], tasks["start"], tasks["end"], texts(tasks["name"]), args
            )
            self._launch_flows(process, tasks, tids, ops, op)
            is_kernel = flagged(tasks, TaskFlag.KERNEL)
            scopes.add(*(column[is_kernel] for column in (tasks["start"], tasks["end"], tasks["name"], op_names)))
            yield
        scopes.finish()
        yield from annotations(
            self._store, process, map(self._shifted, self._timeline.instants.in_order()), "mstx stream"
        )

    def collectives(self, process: Process) -> Iterator[None]:
        strings, threads = self._store.strings, dict[str, int]()
        for batch in map(self._shifted, self._timeline.collectives.in_order()):
            names, group = np.unique(strings.texts(batch["group"]), return_inverse=True)
            for place, members in groups(group):
                rows, thread = batch.take(members), threads.setdefault(names[place], len(threads) + 1)
                title = f"Group {names[place]} Communication" if names[place] else "Communication"
                columns = np.full(len(rows), thread), rows["start"], rows["end"], strings.texts(rows["name"])
                tids = process.slices(title, *columns, stored_args(self._store, rows["detail"]))
                self._launch_flows(process, rows, tids, *self._ops(rows))
            yield

    def overlap(self, process: Process) -> Iterator[None]:
        for track, (start, end) in overlap_tracks(self._timeline):
            offset, threads = self._offset_at(start), np.full(len(start), TRACKS.index(track) + 1)
            process.slices(track, threads, start + offset, end + offset, np.full(len(start), track, object))
            yield
        for rows in self._steps.blocks():
            names = np.array([f"Step {number}" for number in rows["number"].tolist()], object)
            figures = rows[list(PHASES)].tolist()
            args = [{f"{p}_ns": ns for p, ns in zip(PHASES, row, strict=True) if ns >= 0} for row in figures]
            process.slices("Steps", np.full(len(rows), len(TRACKS) + 1), rows["start"], rows["end"], names, args)
            yield

    def _offset_at(self, times: Array) -> Array:
        offsets: Array = self._offsets[self._step_ends.searchsorted(times, "right")]
        return offsets

    def _shifted(self, rows: Array) -> Array:
        offset = self._offset_at(rows["start"])
        rows["start"] += offset
        rows["end"] += offset
        return rows

    def _ops(self, rows: Array) -> tuple[Array, Array]:
        if self._framework and len(self._store.ops):
            return launching_ops(self._store, rows)
        return self._store.ops.read(0, 0), np.full(len(rows), -1)

    def _launch_flows(self, process: Process, rows: Array, tids: Array, ops: Array, op: Array) -> None:
        flows, target = process.events.flows, (process.pid, tids, rows["start"])
        source = self._cann.pid, rows["thread"], rows["call"]
        flows("HostToDevice", "HostToDevice", source, target, flagged(rows, TaskFlag.LINKED))
        if self._framework:
            source = self._framework.pid, column_at(ops, "thread", op, 0), column_at(ops, "start", op, 0)
            flows("torch_to_npu" if self._is_torch else "mindspore_to_npu", "async_npu", source, target, op >= 0)
