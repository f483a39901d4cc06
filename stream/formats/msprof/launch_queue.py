"""One device's launches, from when they are resolved until the device's log gets near them."""

from collections import deque

import numpy as np

from ...columns.rows import NEVER, TASK, Array
from ...columns.scratch import ByteQueue, Spool, Ticket
from ...columns.table import Table

# `start` and `end` are the time of the row, and `serial` is its communication operator's, or -1.
LAUNCHED = np.dtype(
    [*((name, TASK[name]) for name in TASK.names or ()), ("role", "<u2"), ("serial", "<i8")], align=True
)


class LaunchQueue:
    def __init__(self, spool: Spool) -> None:
        self.contexts = Table(spool, LAUNCHED)  # the subtasks of the rows with Role.CONTEXTS
        self.added = self.backlog = 0
        self._bytes = ByteQueue(spool)
        self._batches: deque[tuple[int, Ticket]] = deque()

    @property
    def next_start(self) -> int:
        return self._batches[0][0] if self._batches else NEVER

    def append(self, rows: Array) -> None:
        earliest = int(rows["start"].min())
        self._batches.append((earliest, self._bytes.put(rows.view(np.uint8).data)))
        self.added, self.backlog = self.added + len(rows), self.backlog + len(rows)

    def pop(self) -> Array:
        rows = np.frombuffer(self._bytes.take(self._batches.popleft()[1]), LAUNCHED)
        self.backlog -= len(rows)
        return rows
