"""What makes a time impossible, in any format that is staged, and how that is reported.

A false report is worse than a missed one. So each rule blames only a lone record that the others contradict.
"""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from ...columns.joins import groups
from ...columns.rows import NEVER, NO_TIME, SECOND, UNSET, Array, pick
from ...store.clock import EARLIEST_NS, PLAUSIBLE_NS
from ...store.problems import Damage
from ...store.store import Store
from ..staged_rows import Period, StagedRows

FAR_NS = 3600 * SECOND  # real captures have lone records minutes away from the others
MANY_ROWS = 64  # so many rows in one period are real, however long the pause before them
ZERO_IS_REAL_NS = 10 * SECOND  # a clock that starts with the capture gives a first time below this
FEW_FALLS, MAX_FALL_SHARE = 4, 0.02
MIN_OVERRUN_NS = SECOND
MIN_ROWS_FOR_OVERRUN = 8
SESSION_SLACK_NS = SECOND // 100  # for the difference between the host's clock and the device's


class Fault(IntEnum):
    NONE = 0
    UNREADABLE = 1  # the file gives no start, and its reader has reported that
    OUTSIDE = 2
    OUT_OF_ORDER = 3
    # From here on, the start is near the truth.
    BEFORE_LAUNCH = 4
    BAD_LAUNCH = 5
    # From here on, only the end is bad.
    NO_END = 6  # its reader has reported that too
    NEGATIVE = 7
    ZERO = 8
    OVERRUN = 9
    ENCLOSES = 10
    OVERLAPS = 11
    ENDS_EARLY = 12
    COVERS_STEP = 13


_CAUSES = {
    Fault.OUTSIDE: "it starts outside the capture",
    Fault.OUT_OF_ORDER: "it is out of order with those before and after it",
    Fault.BEFORE_LAUNCH: "it starts long before its launch",
    Fault.BAD_LAUNCH: "the time of its launch is out of order",
    Fault.NEGATIVE: "it ends before it starts",
    Fault.ZERO: "it takes no time",
    Fault.OVERRUN: "it ends long after the capture",
    Fault.ENCLOSES: "later work ran on its stream before it ended",
    Fault.COVERS_STEP: "the whole of the next step ran before it ended",
    Fault.OVERLAPS: "it overlaps another step",
    Fault.ENDS_EARLY: "its thread ran ops between it and the next step",
}


class CaptureSpan:
    """The time that a capture covers, from all its records that share one clock."""

    def __init__(self, staged: Iterable[StagedRows], session: tuple[int, int] | None) -> None:
        periods: dict[int, Period] = {}
        ends: set[int] = set()
        for rows in staged:
            ends.update(rows.latest_ends)
            for number, period in rows.periods.items():
                periods[number] = periods.get(number, Period()).joined(period)
        bulk = _bulk([periods[number] for number in sorted(periods)])
        self.first = 0 if bulk.first < ZERO_IS_REAL_NS or not bulk.rows else bulk.first
        self.last_start = max(bulk.last, 0)
        self._limit = self.last_start + max(FAR_NS, self.last_start - self.first)
        latest = sorted((end for end in ends if self.first <= end <= self._limit), reverse=True)[:2]
        self.end = max([self.last_start, *latest])
        # The latest end may be the bad one, so the one before it shows how far the capture certainly went.
        self._reached = latest[-1] if latest else self.last_start
        self._overrun = max(MIN_OVERRUN_NS, self._reached - self.first) if bulk.rows >= MIN_ROWS_FOR_OVERRUN else NEVER
        # The stated times may be bad too.
        is_sound = session and self.first - FAR_NS < session[0] < self._reached <= session[1] + SESSION_SLACK_NS
        self.session = session if session and is_sound and session[1] <= self._limit else None

    def faults(self, rows: Array) -> Array:
        """The fault of each row that its own times show."""
        start, end = rows["start"], rows["end"]
        faults = np.zeros(len(rows), np.uint8)
        is_outside = (start < self.first) | (start > self.last_start)
        if (is_outside | (end < start) | (end > self._limit)).any():
            faults[end > self._limit] = Fault.OVERRUN
            faults[end < start] = Fault.NEGATIVE
            faults[end == NO_TIME] = Fault.NO_END
            faults[is_outside] = Fault.OUTSIDE
            faults[start == NO_TIME] = Fault.UNREADABLE
        return faults

    def overruns(self, asked_at: Array, ends: Array) -> Array:
        """Which records go on alone, long after they were asked for and all the others have ended."""
        if self.session:
            return ends > self.session[1] + SESSION_SLACK_NS
        alone: Array = ends.clip(min=0) - np.maximum(asked_at, self._reached) > self._overrun
        return alone


def _bulk(periods: list[Period]) -> Period:
    """The busiest period, joined with those on either side that belong to the same capture."""
    if not periods:
        return Period()
    busiest = max(range(len(periods)), key=lambda place: periods[place].rows)
    bulk = periods[busiest]
    for side in (periods[busiest + 1 :], periods[:busiest][::-1]):
        for period in side:
            gap = max(period.first - bulk.last, bulk.first - period.last)
            is_near = gap <= max(FAR_NS, bulk.last - bulk.first)
            is_same_clock = (period.first >= EARLIEST_NS) == (bulk.first >= EARLIEST_NS)
            if is_near or (period.rows >= MANY_ROWS and gap < PLAUSIBLE_NS and is_same_clock):
                bulk = bulk.joined(period)
    return bulk


def out_of_order(low: Array, high: Array, lanes: Array | None = None) -> Array:
    """Which entries break an ascending order that the two on each side of them keep.

    An entry is any value from `low` to `high`, so a wide one fits anywhere. Each lane is a sequence of its own, and
    its entries are adjacent.
    """
    lanes = np.zeros(len(low), np.int8) if lanes is None else lanes

    def may_precede(first: Array, second: Array) -> Array:
        exists = (first >= 0) & (second < len(low))
        first, second = first.clip(0, len(low) - 1), second.clip(0, len(low) - 1)
        is_compared = exists & (lanes[first] == lanes[at]) & (lanes[second] == lanes[at])
        in_order: Array = ~is_compared | (low[first] <= high[second])
        return in_order

    falls = np.flatnonzero((low[:-1] > high[1:]) & (lanes[:-1] == lanes[1:]))
    at, found = np.concatenate((falls, falls + 1)), np.zeros(len(low), bool)
    # With many falls there is no order to break.
    if 0 < len(falls) <= max(FEW_FALLS, MAX_FALL_SHARE * len(low)):
        pairs = (-2, -1), (-2, 1), (-1, 1), (-1, 2), (1, 2)
        found[at] = np.all([may_precede(at + first, at + second) for first, second in pairs], axis=0)
    return found


def report(store: Store, staged: StagedRows, what: str, rows: Array, faults: Array) -> None:
    """Reports the rows that have a fault. Each cause names its first row, with the times that its file gives."""
    bad = np.flatnonzero(faults)
    for fault, members in groups(faults[bad]):
        if fault not in _CAUSES:
            continue
        row, names = rows[bad[members[0]]], rows.dtype.names or ()
        start, duration = int(row["start"]), int(row["end"]) - int(row["start"])
        source = staged.source_of(start)
        place = f"the {what}"
        if "name" in names:
            place += f" {store.strings[int(row['name'])][:80]!r}"
        elif "number" in names:
            place += f" {row['number']}"
        if "stream" in names and row["stream"] not in (0, UNSET):
            place += f" on stream {row['stream']}"
        place += f" at {_microseconds(start and start - source.shift)} us"
        if row["end"] != NO_TIME:
            place += f", lasting {_microseconds(duration)} us,"
        cause = f"{place} has an impossible time: {_CAUSES[Fault(fault)]}"
        store.problems.report(source.file, 0, source.format, Damage.BAD_TIME, cause, len(members))


def sound_rows(store: Store, span: CaptureSpan, staged: StagedRows, what: str, rows: Array) -> Array:
    """Reports the rows whose own times are impossible, and gives the others."""
    faults = span.faults(rows)
    report(store, staged, what, rows, faults)
    return pick(rows, faults == Fault.NONE)


def _microseconds(ns: int) -> str:
    whole, part = divmod(abs(ns), 1000)
    return f"{'-' * (ns < 0)}{whole}.{part:03}".rstrip("0").rstrip(".")
