"""Finds the records whose time cannot be right, from the order in which they were written.

A writer stamps a record and then appends it, so times rise through a file: exactly on one thread, and roughly across
threads. A time is bad if the records on both sides of it agree with each other, and it does not lie between them. A
block of old records, as a captured graph leaves, breaks the order without making any one record such an outlier.

A verdict needs the records that follow, so the last ones are held back. The caller may take them early to save time,
and `came_late` then says if a verdict has changed.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...columns.rows import NEVER, NO_TIME, SECOND, Array, join
from ...store.clock import Clock

REACH = 64  # how many records away a neighbour on the same thread may be
BLOCK_REACH = 32  # the longest run of bad times that shows as one
SAME_THREAD_NS = 100_000
ACROSS_THREADS_NS = 60 * SECOND
# Without an end marker, a last record that is further than this after the one before is not believed.
LONGEST_SILENCE_NS = 3600 * SECOND
IMPLAUSIBLE = NEVER  # in place of a time that is known to be bad


class Intake(Enum):
    MORE_FOLLOWS = 0
    CAUGHT_UP = 1  # all bytes so far have been read, and someone waits for them
    ENDED = 2


class Judged(NamedTuple):
    """Records in file order. Times are ticks."""

    columns: list[Array]
    is_far: Array  # out of order among all records
    is_near: Array  # out of order on its thread
    before: Array  # the time of the record before it on its thread, if any record is bad

    @property
    def is_bad(self) -> Array:
        found: Array = self.is_far | self.is_near
        return found


def outliers(times: Array, before: Array, after: Array, tolerance: int) -> Array:
    found: Array = (before - tolerance <= after) & ((times < before - tolerance) | (times - tolerance > after))
    return found


def _by_thread(threads: Array) -> Array:
    # numpy sorts so short a key in linear time.
    return np.argsort(threads.astype(np.uint16), kind="stable")


def thread_neighbours(times: Array, threads: Array) -> tuple[Array, Array]:
    """The times before and after each one on its thread. NO_TIME and NEVER stand for none within reach."""
    order = _by_thread(threads)
    earlier, later = order[:-1], order[1:]
    are_close = (threads[earlier] == threads[later]) & (later - earlier <= REACH)
    earlier, later = earlier[are_close], later[are_close]
    before, after = np.full(len(times), NO_TIME), np.full(len(times), NEVER)
    before[later], after[earlier] = times[earlier], times[later]
    return before, after


class TimeOrder:
    """One file's records.

    `is_sorted` is for a device's log, whose streams stand for threads. It is nearly in order as a whole, so a run of
    bad times shows too, and records that are in order need not wait for the next one of their stream.
    """

    def __init__(self, clock: Clock, is_sorted: bool = False) -> None:
        self.came_late = False
        self.window: list[Array] = []  # times, threads and the caller's columns
        self._clock, self._is_sorted = clock, is_sorted
        self._near = clock.ticks_in(SAME_THREAD_NS)
        self._far = clock.ticks_in(SECOND if is_sorted else ACROSS_THREADS_NS)
        self._were_bad = np.zeros(0, bool)  # for the records at the start of the window, which have been taken
        self._has_first_record = True

    @property
    def held(self) -> int:
        return len(self.window[0]) - len(self._were_bad) if self.window else 0

    def add(self, times: Array, threads: Array, *columns: Array) -> None:
        new = times, threads, *columns
        if self.window and len(self.window[0]):
            self.window = [_joined(old, rows) for old, rows in zip(self.window, new, strict=True)]
        else:
            self.window = list(new)

    def take(self, intake: Intake, recording: tuple[int, int], hold: int = 0) -> Judged:
        """The records that can be judged by now, less at least `hold`. `recording` is in nanoseconds."""
        times, threads, *columns = self.window
        first = len(self._were_bad)
        stop = len(times) if intake == Intake.ENDED else max(first, len(times) - max(hold, self._unsure(intake)))
        is_far, is_near, before = self._judge(times, threads, intake, recording)
        is_bad = is_far | is_near
        recent = slice(max(0, first - REACH), first)
        self.came_late |= bool((is_bad[recent] != self._were_bad[recent]).any())
        kept = max(0, stop - 2 * REACH)
        self._has_first_record &= not kept
        self.window, self._were_bad = [column[kept:].copy() for column in self.window], is_bad[kept:stop]
        own = slice(first, stop)
        return Judged([column[own] for column in columns], is_far[own], is_near[own], before[own])

    def _unsure(self, intake: Intake) -> int:
        """How many of the last records wait for those that follow."""
        if not self._is_sorted and intake == Intake.MORE_FOLLOWS:
            return REACH
        times = self.window[0][-REACH - 1 :]
        jumps = np.diff(times, prepend=times[:1])
        if intake == Intake.CAUGHT_UP:
            return int((np.abs(jumps[-1:]) > self._clock.ticks_in(LONGEST_SILENCE_NS)).any())
        is_odd = (jumps < -self._near) | (jumps > self._far)
        if is_odd.any():
            return len(times) - int(is_odd.argmax()) + 1
        return int(len(times) == 1 or (jumps[-1:] > self._near).any())

    def _judge(
        self, times: Array, threads: Array, intake: Intake, recording: tuple[int, int]
    ) -> tuple[Array, Array, Array]:
        start, end = self._bounds(times, intake, recording)
        is_far = times == IMPLAUSIBLE
        if not len(times) or (not is_far.any() and self._is_in_order(times, threads, start, end)):
            return is_far, is_far, times
        for distance in (1, BLOCK_REACH) if self._is_sorted else (1,):
            padded = np.concatenate((np.full(distance, start), times, np.full(distance, end)))
            is_far |= outliers(times, padded[: len(times)], padded[2 * distance :], self._far)
        # A time that is far off is no witness against its neighbours.
        before, after = thread_neighbours(times, np.where(is_far, -1, threads.astype(np.int64)))
        is_last = (after == NEVER) & (before != NO_TIME) & (np.arange(len(times)) >= len(times) - REACH)
        witness = np.where(before == NO_TIME, np.minimum(times, start), before)
        is_near = outliers(times, witness, np.where(is_last, end, after), self._near)
        if self._is_sorted:
            following = np.append(times[1:], end)
            is_above_next = times - self._near > following
            is_near &= is_above_next | (times < before)
            is_near[self._above_all_that_follow(times, np.flatnonzero(is_above_next), start, end)] = True
        return is_far, is_near & ~is_far, before

    def _is_in_order(self, times: Array, threads: Array, start: int, end: int) -> bool:
        """Nearly every batch is, and this test costs a small part of the search."""
        if times[0] < start or times[-1] > end:
            return False
        if (times[1:] >= times[:-1]).all() or (disorder := (np.maximum.accumulate(times) - times).max()) <= self._near:
            return True
        if self._is_sorted or disorder > self._far or times.max() > end:
            return False
        order = _by_thread(threads)
        times, threads = times.take(order), threads.take(order)
        return not ((times[1:] < times[:-1] - self._near) & (threads[1:] == threads[:-1])).any()

    def _above_all_that_follow(self, times: Array, places: Array, start: int, end: int) -> Array:
        """A stream that is seldom used has no neighbour to judge by, but no record is written before its time."""
        padded = np.concatenate(
            ([start], np.where(times == IMPLAUSIBLE, NO_TIME, times), np.full(BLOCK_REACH, NO_TIME))
        )
        highest = sliding_window_view(padded[2:], BLOCK_REACH)[places].max(axis=1)
        highest[places == len(times) - 1] = end
        is_above = (times[places] - self._near > highest) & (padded[places] - self._near <= highest)
        found: Array = places[is_above]
        return found

    def _bounds(self, times: Array, intake: Intake, recording: tuple[int, int]) -> tuple[int, int]:
        """What stands for the records before the first and after the last."""
        clock, (start, end) = self._clock, recording
        # A warm-up writes records between the clock's anchor and the start of recording.
        earliest = min(clock.to_ticks(start), clock.anchor_ticks)
        start = earliest if start != NO_TIME and self._has_first_record else NO_TIME
        if end != NEVER and intake != Intake.MORE_FOLLOWS:
            return start, clock.to_ticks(end)
        if intake != Intake.ENDED:
            return start, NEVER
        earlier = times[:-1][times[:-1] != IMPLAUSIBLE]
        return start, int(earlier[-1]) + clock.ticks_in(LONGEST_SILENCE_NS) if len(earlier) else NEVER


def _joined(old: Array, new: Array) -> Array:
    return join((old, new), old.dtype) if old.dtype.names else np.concatenate((old, new))
