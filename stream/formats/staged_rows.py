"""Rows that wait to be sorted, and what is remembered of them so that their times can be judged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..columns.external_sort import Sorter
from ..columns.joins import groups
from ..columns.rows import NEVER, NO_TIME, Array
from ..columns.scratch import Spool

MAX_AT_ONE_TIME = 65_536  # rows with one key cannot be split into batches
PERIOD_BITS = 40  # a period lasts 18 minutes
MAX_PERIODS = 4096
MAX_STRAY_RUNS = 10_000
LATEST_ENDS = 8


class Source(NamedTuple):
    """The file that rows come from."""

    file: str = ""
    format: str = ""
    shift: int = 0  # what was added to the file's times


class Period(NamedTuple):
    """The number of rows that start in one period, and the first and last of those starts."""

    rows: int = 0
    first: int = NEVER
    last: int = NO_TIME

    def joined(self, other: "Period") -> "Period":
        return Period(self.rows + other.rows, min(self.first, other.first), max(self.last, other.last))


class StagedRows(Sorter):
    """Takes rows with any times. A start or end that the file does not give is NO_TIME."""

    def __init__(self, spool: Spool, dtype: np.dtype[Any], source: Callable[[], Source], key: str = "start") -> None:
        super().__init__(spool, dtype, key, MAX_AT_ONE_TIME)
        self.periods: dict[int, Period] = {}
        self.latest_ends: list[int] = []  # distinct, and the latest comes first
        # For each run of rows that are far in time from the others: the time between its neighbours in the file.
        self.stray_runs: list[tuple[int, int]] = []
        self._current_source = source
        self._at_zero = 0
        self._extents: dict[Source, tuple[int, int]] = {}

    def add(self, rows: Array) -> None:
        if not len(rows):
            return
        super().add(rows)
        starts, ends = np.ascontiguousarray(rows["start"]), np.ascontiguousarray(rows["end"])
        first, last, source = int(starts.min()), int(starts.max()), self._current_source()
        low, high = self._extents.get(source, (first, last))
        self._extents[source] = min(low, first), max(high, last)
        if first > 0 and first >> PERIOD_BITS == last >> PERIOD_BITS:
            self._count(Period(len(rows), first, last))
        else:
            self._count_scattered(starts)
            self._at_zero += int(np.count_nonzero(rows[self._key] == 0)) if self._key != "link" else 0
        latest = int(ends.max())
        runner_up = int(ends.max(initial=NO_TIME, where=ends < latest))
        self.latest_ends = sorted({latest, runner_up, *self.latest_ends}, reverse=True)[:LATEST_ENDS]

    @property
    def dropped_with_times(self) -> int:
        """Rows at time zero are left out anyway, so too many of them do no further harm."""
        return max(0, self.dropped - max(0, self._at_zero - MAX_AT_ONE_TIME))

    def source_of(self, start: int) -> Source:
        """Rows do not carry their file. Of the files that cover this start, it is the one with the shortest extent."""
        lengths = {source: high - low for source, (low, high) in self._extents.items() if low <= start <= high}
        return min(lengths, key=lengths.__getitem__, default=next(iter(self._extents)))

    def _count(self, period: Period) -> None:
        number = period.first >> PERIOD_BITS
        if number in self.periods or len(self.periods) < MAX_PERIODS:
            self.periods[number] = self.periods.get(number, Period()).joined(period)

    def _count_scattered(self, starts: Array) -> None:
        positive = starts[starts > 0]
        if not len(positive):
            return
        for _, members in groups(positive >> PERIOD_BITS):
            self._count(Period(len(members), int(positive[members].min()), int(positive[members].max())))
        middle = np.sort(positive)[len(positive) // 2]
        near = np.flatnonzero((starts > 0) & (np.abs(starts.clip(min=0) - middle) >> PERIOD_BITS == 0))
        # A run at either edge of the batch has a neighbour on one side only.
        edges = np.concatenate(([-1], near, [len(starts)]))
        for gap in np.flatnonzero(np.diff(edges) > 1)[: MAX_STRAY_RUNS - len(self.stray_runs)].tolist():
            neighbours = near[max(0, gap - 1) : gap + 1]
            self.stray_runs.append((int(starts[neighbours].min()), int(starts[neighbours].max()) + 2))
