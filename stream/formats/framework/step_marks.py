"""Repairs the step marks of op_range that have a bad time, so that their steps are incomplete and not absurd.

The profiler opens each mark as it closes the one before, and writes it after the ranges that it holds.
"""

from typing import NamedTuple

import numpy as np

from ...columns.rows import MILLISECOND, NEVER, NO_TIME, Array, OpKind, pick
from ...store.store import Store
from ..common.time_order import LONGEST_SILENCE_NS, SAME_THREAD_NS

GAP_SHARE = 0.02  # of a step. A shorter gap before its mark is not examined
EARLY_START_NS = MILLISECOND  # how long before recording the first mark may begin


class _Mark(NamedTuple):
    number: int
    start: int
    end: int
    follows_closely: bool  # it began as the one before it ended


class StepMarks:
    def __init__(self, store: Store) -> None:
        self.came_late = False
        self._store = store
        self._previous: _Mark | None = None
        self._thread = -1  # the previous mark's
        self._own_from = 0  # the place after it in this batch
        self._own_start = NEVER  # the first start after it in earlier batches

    def repair(self, ops: Array, previous_ends: Array) -> tuple[list[int], list[int]]:
        """Changes the marks among `ops`, where NO_TIME stands for a time that is known to be bad.

        `previous_ends` are the ends of the ranges before them on their thread. Gives the places of the marks that were
        repaired, and of those that repeat an earlier one and so make no step.
        """
        repaired, repeated = [], []
        places = np.flatnonzero(ops["kind"] == OpKind.MARK)
        stated = ops[["number", "start", "end"]][places].tolist()
        for place, (number, start, end) in zip(places.tolist(), stated, strict=True):
            previous = self._previous
            if previous and number <= previous.number and NO_TIME < start <= previous.start:
                ops["kind"][place] = OpKind.IDLE
                repeated.append(place)
                continue
            sound_end = self._sound_end(ops, place, start, end, int(previous_ends[place]))
            sound_start = self._sound_start(ops, place, number, start, sound_end)
            overlaps = previous is not None and start < previous.end - SAME_THREAD_NS <= sound_end
            if overlaps or (sound_start, sound_end) != (start, end):
                ops["start"][place], ops["end"][place] = sound_start, sound_end
                repaired.append(place)
            is_close = previous is not None and sound_start - previous.end <= _small_gap(previous.end, sound_end)
            self._previous = _Mark(number, sound_start, sound_end, is_close)
            self._thread, self._own_from, self._own_start = int(ops["thread"][place]), place + 1, NEVER
        self._own_start, self._own_from = self._first_own_start(ops, len(ops)), 0
        return repaired, repeated

    def _sound_end(self, ops: Array, place: int, start: int, end: int, previous_range_end: int) -> int:
        if end != NO_TIME:
            return end
        if previous_range_end != NO_TIME:
            return previous_range_end
        ends = ops["end"][:place]
        return int(ends.max()) if len(ends) else max(self._store.ops.extent()[1], start, 0)

    def _sound_start(self, ops: Array, place: int, number: int, start: int, end: int) -> int:
        previous = self._previous
        if previous is None:
            first_range = self._first_range_start(ops[:place])
            earliest = self._store.recording[0] - EARLY_START_NS
            if earliest < NO_TIME:
                earliest = first_range - LONGEST_SILENCE_NS if first_range != NEVER else NO_TIME + 1
            is_early = start < min(earliest, first_range - EARLY_START_NS)
            if is_early or start > end or self._is_late(ops, place, max(earliest, NO_TIME), start, end):
                return min(first_range, end)
            return start
        if end < previous.end:
            # The previous mark was the file's last record when it was judged, and its end was the wrong one.
            self.came_late = True
            return start if NO_TIME < start <= end else end
        is_next = number == previous.number + 1
        if start > end or start == NO_TIME:
            return previous.end
        if start < previous.end - SAME_THREAD_NS:
            # Either time may be the bad one. This step's own ranges show where it had begun.
            return max(start, min(previous.end, self._first_own_start(ops, place)))
        return previous.end if is_next and self._is_late(ops, place, previous.end, start, end) else start

    def _is_late(self, ops: Array, place: int, earliest: int, start: int, end: int) -> bool:
        """Whether ranges of the mark's own thread began in the gap before it.

        A program that sets marks of its own may work between them, but then it always does, and finishes that work
        before it opens the next mark.
        """
        if self._previous and start - earliest <= _small_gap(earliest, end):
            return False
        is_habit = not (self._previous and self._previous.follows_closely)
        for ranges in (*self._store.ops.overlapping(start if is_habit else earliest, start), ops[:place]):
            ranges = pick(ranges, (ranges["thread"] == ops["thread"][place]) & (ranges["kind"] < OpKind.FRAME))
            in_gap = (ranges["start"] >= earliest) & (ranges["start"] < start - SAME_THREAD_NS)
            if (in_gap & (ranges["end"] > start) & (ranges["end"] <= end) if is_habit else in_gap).any():
                return True
        return False

    def _first_own_start(self, ops: Array, stop: int) -> int:
        """The first start among the ranges that the marks' thread has written since the previous mark."""
        ranges = ops[self._own_from : stop]
        is_own = (ranges["thread"] == self._thread) & (ranges["kind"] < OpKind.FRAME)
        return int(ranges["start"][is_own].min(initial=self._own_start))

    def _first_range_start(self, ops: Array) -> int:
        starts = ops["start"][ops["start"] != NO_TIME]
        return int(starts.min(initial=self._store.ops.extent()[0]))


def _small_gap(start: int, end: int) -> float:
    return SAME_THREAD_NS + GAP_SHARE * (end - start)
