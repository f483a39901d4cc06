"""The points that a graph marks in each step, whichever file they come from: they give the steps and their table."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...columns.rows import MARK, NO_TIME, Array, columns, convert
from ...columns.table import Table
from ...store.store import Store
from ..file_format import Target
from .devices import MAX_TIME, Device
from .findings import kept
from .op_names import short_name

MAX_COLLECTIVES = 4096  # in a step, and columns in the table
BATCH_STEPS = 256

# `backward_end` is NO_TIME for a network that only infers.
POINTS = columns(i8="start end number forward_start backward_end")
# Indexed by its step's start, so that a step finds its own.
EDGES = columns(i8="start end step_start", u4="column name stream")


class Collective(NamedTuple):
    column: str  # of the vendor's table
    name: str
    stream: int
    start: int
    end: int


class TracedStep(NamedTuple):
    start: int
    end: int
    number: int
    forward_start: int
    backward_end: int
    collectives: list[Collective]

    @property
    def is_plausible(self) -> bool:
        points = self.forward_start, self.start if self.backward_end == NO_TIME else self.backward_end, self.number + 1
        spans = (self.start, self.end), *((each.start, each.end) for each in self.collectives)
        return all(0 < point < MAX_TIME for point in points) and all(0 < a <= b < MAX_TIME for a, b in spans)


class StepPoints:
    def __init__(self, store: Store) -> None:
        self.steps, self.edges = Table(store.spool, POINTS), Table(store.spool, EDGES, "step_start")
        self.columns: dict[str, int] = {}
        self.device: int | None = None
        self._strings = store.strings

    def add(self, steps: list[TracedStep]) -> tuple[Array, Array]:
        points = np.array([step[:5] for step in steps], POINTS)
        rows = [
            (each.start, each.end, step.start, self._place(each.column), self._strings.intern(each.name), each.stream)
            for step in steps
            for each in step.collectives
        ]
        edges = np.array(rows, EDGES)
        self.steps.append(points)
        self.edges.append(edges)
        return points, edges

    def _place(self, column: str) -> int:
        if len(self.columns) < MAX_COLLECTIVES:
            self.columns.setdefault(column, len(self.columns))
        return self.columns.get(column, MAX_COLLECTIVES)


def keep_steps(target: Target, device: int | None, steps: Iterable[TracedStep]) -> Iterator[tuple[Array, Array]]:
    """Batches of their points and edges. The table holds the steps of only one device."""
    store, remaining = target.store, iter(steps)
    while batch := list(islice(remaining, BATCH_STEPS)):
        table = kept(store, StepPoints, lambda: StepPoints(store))
        table.device = table.device if len(table.steps) else device
        yield (table if table.device == device else StepPoints(store)).add(batch)


def stage_steps(target: Target, number: int, steps: Iterable[TracedStep], with_collectives: bool) -> Iterator[None]:
    device = Device(target, number)
    for points, edges in keep_steps(target, number, steps):
        device.staged.marks.add(convert(points, MARK))
        device.coverage.last_step_start[number] = int(points["start"].max())
        if with_collectives:
            device.set_clock_by(int(points["start"][0]))
            device.add_collectives(edges)
            device.coverage.traced_collectives.update(map(short_name, target.store.strings.texts(edges["name"])))
        yield
