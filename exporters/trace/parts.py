"""Which stretches of time go into one trace file. They end at step edges."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...stream.columns.rows import NEVER, NO_TIME, Array
from ...stream.columns.table import Spans, Table
from ...stream.steps.builder import STEP
from ..writing.output import Output


class TimeRange(NamedTuple):
    """The device runs behind the host, so each has its own edges."""

    host: Spans
    devices: dict[int, Spans]


def within(times: Array, spans: Spans) -> Array:
    inside: Array = np.ravel(spans).searchsorted(times, "right") % 2 == 1
    return inside


class Stretches:
    """One for each chosen step, up to the next step. A capture without steps has stretches of so many rows."""

    def __init__(self, output: Output) -> None:
        store, engine = output.store, output.engine
        self._host_tables = store.ops, store.queue_ops, store.frames, store.cpu_kernels
        self._tasks = {device: timeline.tasks for device, timeline in store.devices.items()}
        steps = {device: each.table.between(NO_TIME, NEVER) for device, each in engine.steps.items()}
        self.steps = leading = max(steps.values(), key=len, default=np.zeros(0, STEP))
        if not len(leading):
            cuts = sorted({cut for table in (*self._host_tables, *self._tasks.values()) for cut in table.cuts()})
            self._host = np.array([NO_TIME + 1, *cuts, NEVER])
            self._devices = dict.fromkeys(self._tasks, self._host)
            self.chosen = np.arange(0 if output.options.steps else len(self._host) - 1)
            return
        is_all = not output.options.steps
        self._host = _edges(leading["mark_start"], leading["mark_end"], is_all)
        self._devices = {}
        for device in self._tasks:
            own = steps[device] if len(steps.get(device, ())) == len(leading) else leading
            self._devices[device] = _edges(own["start"] - own["offset"], own["end"] - own["offset"], is_all)
        self.chosen = np.flatnonzero(output.options.steps.mask(leading["number"]))

    def row_counts(self) -> Array:
        """Of each chosen stretch, as a measure of its size."""
        counts = np.ones(len(self._host) - 1, np.int64)
        for table in self._host_tables:
            counts += _counts(table, self._host)
        for device, table in self._tasks.items():
            counts += _counts(table, self._devices[device])
        return counts.take(self.chosen)

    def part(self, first: int, stop: int) -> TimeRange:
        """Of `chosen[first:stop]`."""
        chosen = self.chosen[first:stop]
        breaks = [0, *(np.flatnonzero(np.diff(chosen) > 1) + 1).tolist(), len(chosen)] if len(chosen) else []

        def spans(edges: Array) -> Spans:
            return [(int(edges[chosen[a]]), int(edges[chosen[b - 1] + 1])) for a, b in pairwise(breaks)]

        return TimeRange(spans(self._host), {device: spans(edges) for device, edges in self._devices.items()})


def _edges(starts: Array, ends: Array, is_all: bool) -> Array:
    edges = np.maximum.accumulate(np.append(starts, ends[-1] + 1))
    if is_all:
        edges[[0, -1]] = NO_TIME + 1, NEVER
    return edges


def _counts(table: Table, edges: Array) -> Array:
    counts = np.zeros(len(edges) + 1, np.int64)
    for rows in table.blocks():
        np.add.at(counts, edges.searchsorted(rows["start"], "right"), 1)
    return counts[1:-1]
