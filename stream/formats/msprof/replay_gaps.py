"""Finds where the device's log lacks tasks of a replayed graph, which has no launches to miss them by.

A lane is the tasks that one graph has on one stream. Unless it has a branch, each replay runs them all, in the order in
which they were loaded.
"""

import numpy as np

from ...columns.joins import groups
from ...columns.rows import BLIND_SPOT, NEVER, Array, Blindness, TaskFlag, flagged
from .kernel_names import Role

SHORTEST_GAP_NS = 100_000


class ReplayGaps:
    def __init__(self) -> None:
        self._first_start = np.zeros(0, np.int64)  # of each of the graphs' rows
        self._lane = np.zeros(0, np.int64)  # a lane's number is that of its first row
        self._place = np.zeros(0, np.int64)  # among the kernels and collectives of its lane, or -1
        self._rows: dict[int, Array] = {}  # those, by lane
        self._last: dict[int, tuple[int, int]] = {}  # by lane: the place and end of its last one

    def find(self, graph_rows: Array, rows: Array, runs: Array) -> Array:
        """Blind spots before these runs, in their order. `rows` has each one's place in `graph_rows`."""
        if len(graph_rows) > len(self._place):
            self._index(graph_rows)
        is_work = self._place[rows] >= 0
        rows, starts, ends = rows[is_work], runs["start"][is_work], runs["end"][is_work]
        np.minimum.at(self._first_start, rows, starts)
        spots = []
        for lane, own in groups(self._lane[rows]):
            in_order, places = self._rows[lane], self._place[rows[own]]
            last_place, last_end = self._last.get(lane, (-1, NEVER))
            self._last[lane] = int(places[-1]), int(ends[own[-1]])
            before, idle_from = np.append(last_place, places[:-1]), np.append(last_end, ends[own[:-1]])
            skipped = (places - before - 1) % len(in_order)
            for at in np.flatnonzero((skipped > 0) & (starts[own] - idle_from > SHORTEST_GAP_NS)).tolist():
                missed = in_order.take(np.arange(skipped[at]) + before[at] + 1, mode="wrap")
                if (self._first_start[missed] < idle_from[at]).any():
                    spots.append((idle_from[at], starts[own[at]], Blindness.LOST_RECORDS))
        return np.array(spots, BLIND_SPOT)

    def _index(self, graph_rows: Array) -> None:
        self._first_start = np.append(self._first_start, np.full(len(graph_rows) - len(self._place), NEVER))
        self._lane, self._place = _lanes(graph_rows), np.full(len(graph_rows), -1)
        is_master = graph_rows["role"] & (Role.MASTER | Role.AWAITED) == Role.MASTER | Role.AWAITED
        may_skip = np.isin(self._lane, self._lane[graph_rows["role"] & Role.BRANCH != 0])
        work = np.flatnonzero((flagged(graph_rows, TaskFlag.KERNEL) | is_master) & ~may_skip)
        for lane, own in groups(self._lane[work]):
            self._rows[lane], self._place[work[own]] = work[own], np.arange(len(own))


def _lanes(graph_rows: Array) -> Array:
    """A graph may get the stream of one that was unloaded. Then the model changes, or the task ids begin again."""
    lanes = np.zeros(len(graph_rows), np.int64)
    for _, rows in groups(graph_rows["stream"]):
        models, tasks = graph_rows["model"][rows], graph_rows["task"][rows]
        begins_lane = np.append(True, (models[1:] != models[:-1]) | (tasks[1:] < tasks[:-1]))
        lanes[rows] = np.maximum.accumulate(rows * begins_lane)
    return lanes
