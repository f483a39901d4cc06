"""The tasks of collectives in a trace. Each group's thread is followed by one thread for each of its planes."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...columns.joins import groups
from ...columns.rows import NO_TIME, TRANSFER, Array, convert, pick
from ...columns.table import BLOCK_ROWS, Table
from ..staged_rows import StagedRows
from .events import Lane, number_in
from .lanes import Lanes, thread_of


class Planes:
    """`details` has the rest of each transfer, at the place that its event's `number` gives."""

    def __init__(self, lanes: Lanes, details: Table) -> None:
        self._lanes, self._details = lanes, details
        self._groups: dict[tuple[str, int | str], dict[int, int]] = defaultdict(dict)  # by process, then by thread
        self._planes: dict[Lane, int] = {}
        self._rows: dict[int, StagedRows] = {}

    def name_group(self, lane: Lane, group: int) -> None:
        self._groups[lane.file, lane.pid][thread_of(lane)] = group

    def add(self, lane: Lane, device: int, events: Array) -> None:
        # A transfer repeats the times of its task, and a bad one is reported for that.
        events = pick(events, (events["start"] > 0) & (events["start"] <= events["end"]))
        rows = np.zeros(len(events), TRANSFER)
        for block, members in groups(events["number"] // BLOCK_ROWS):
            details = self._details.read(block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS)
            rows[members] = convert(details.take(events["number"][members] % BLOCK_ROWS), TRANSFER)
        for column in ("start", "end", "name"):
            rows[column] = events[column]
        plane = number_in(self._lanes.title(lane)) % 2**32
        rows["plane"], rows["master"], rows["collective"] = plane, plane == 0, NO_TIME
        rows["group"] = self._planes.setdefault(lane, len(self._planes))  # until the groups have their names
        if device not in self._rows:
            self._lanes.device(device)  # it counts towards the limit
            self._rows[device] = self._lanes.staging.new_rows(TRANSFER)
        self._rows[device].add(rows)

    def finish(self) -> Iterator[None]:
        group_of_plane = np.array(list(map(self._group_of, self._planes)), np.uint32)
        for device, sorter in self._rows.items():
            for rows in self._lanes.staging.in_order(sorter):
                rows = rows.copy()
                rows["group"] = group_of_plane[rows["group"]]
                self._lanes.target.store.device(device).transfers.append(rows)
                yield

    def _group_of(self, plane: Lane) -> int:
        named = self._groups[plane.file, plane.pid]
        earlier = [thread for thread in named if thread <= thread_of(plane)]
        return named[max(earlier) if earlier else min(named)] if named else 0
