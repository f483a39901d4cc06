"""Judges a device's work by its streams. A stream runs one task at a time, in the order of the launches."""

from collections.abc import Iterator

import numpy as np

from ...columns.joins import groups, map_distinct
from ...columns.rows import MILLISECOND, NEVER, NO_TIME, UNSET, Array, TaskFlag, columns, flagged, join, pick
from ...columns.table import Table
from ...store.store import Store
from ..staging import STAGED_TASK, is_user_range
from .bad_times import CaptureSpan, Fault, out_of_order

OVERLAP_NS = 50_000  # a real task can end this long after the next one on its stream
LONE_OVERLAP_NS = 400_000  # a longer overlap is real only if other runs of the kernel overlap too
MAX_LEAD_NS = MILLISECOND  # a real task can seem to start this much further before its launch than others do
QUEUED_NS = MILLISECOND  # a task that was waiting for the one before it on its stream starts within this
NEVER_ZERO_NS = 20_000  # a kernel that usually takes this long cannot take no time
# A stream on which more tasks than this overlap runs them in parallel, whatever the file calls it.
MAX_FAULTY_SHARE, ALWAYS_FAULTY_ROWS = 0.1, 3
NEIGHBOURS = 2  # on each side
MAX_WAITING_ROWS = 65_536
BATCH_ROWS = 16_384

# `asked` and `asked_until` are the launch call. Rows of one `unit` may run in parallel. `place` is in the table.
_ENTRY = columns(i8="start end asked asked_until link unit lane place kind", u1="is_judged")


class StreamOrder:
    """Takes tasks or collectives in order of start, and then gives them back with the fault of each.

    A row can be judged only when the next ones on its stream have come, so the rows wait in a scratch table.
    """

    def __init__(self, store: Store, span: CaptureSpan, dtype: np.dtype[np.void], has_steps: bool) -> None:
        self._strings, self._span, self._has_steps = store.strings, span, has_steps
        self._rows = Table(store.spool, dtype)
        self._waiting = np.zeros(0, _ENTRY)  # the last few of each stream
        self._faults: list[tuple[Array, Array]] = []  # places, and their faults
        self._enclosing: list[tuple[Array, Array]] = []  # places, and those of the rows that they enclose
        self._early: list[Array] = []  # the places of rows that start long before their launch
        self._lead = 0  # how much the device's clock is known to run ahead

    def add(self, rows: Array, call_ends: Array) -> None:
        """`call_ends` has the end of each row's launch call, or NEVER if that does not fix the row's order."""
        faults = self._own_faults(rows)
        places = len(self._rows) + np.arange(len(rows))
        self._rows.append(rows)
        self._note(places, faults)
        if (is_early := self._start_too_early(rows, (rows["launch"] != NO_TIME) & (faults == Fault.NONE))).any():
            self._early.append(places[is_early])
        entries = np.zeros(len(rows), _ENTRY)
        entries["start"], entries["end"], entries["link"] = rows["start"], rows["end"], rows["link"]
        entries["asked"], entries["asked_until"], entries["place"] = rows["launch"], call_ends, places
        entries["kind"] = _kinds(rows)
        entries["lane"], entries["unit"] = self._lanes(rows), _units(rows, places)
        entries = pick(entries, (faults == Fault.NONE) & (entries["lane"] >= 0))
        self._judge(join((self._waiting, entries), _ENTRY), final=len(self._waiting) > MAX_WAITING_ROWS)

    def judged(self) -> Iterator[tuple[Array, Array]]:
        """Batches of all the rows, with their faults."""
        self._judge(self._waiting, final=True)
        # The first fault that is noted for a row stands. Its order says best which of its times is bad.
        for places in self._early:
            self._note(places, np.full(len(places), Fault.BEFORE_LAUNCH))
        misplaced = np.concatenate([np.zeros(0, np.int64), *(places for places, _ in self._faults)])
        for places, enclosed in self._enclosing:
            # A row that has itself been moved into another one proves nothing against that.
            self._note(places, np.where(np.isin(enclosed, misplaced), Fault.NONE, Fault.ENCLOSES))
        places = np.concatenate([np.zeros(0, np.int64), *(places for places, _ in self._faults)])
        faults = np.concatenate([np.zeros(0, np.uint8), *(faults for _, faults in self._faults)])
        places, earliest = np.unique(places, return_index=True)
        for first in range(0, len(self._rows), BATCH_ROWS):
            rows = self._rows.read(first, first + BATCH_ROWS)
            own, found = slice(*places.searchsorted((first, first + len(rows)))), np.zeros(len(rows), np.uint8)
            found[places[own] - first] = faults[earliest[own]]
            yield rows, found

    def hold_up_their_streams(self, rows: Array) -> Array:
        """Which of these few rows have the next on their stream begin as they end, which proves their end."""
        found = np.zeros(len(rows), bool)
        for place, (lane, end) in enumerate(zip(self._lanes(rows).tolist(), rows["end"].tolist(), strict=True)):
            for near in self._rows.overlapping(end - OVERLAP_NS, end + QUEUED_NS) if lane >= 0 else ():
                found[place] |= ((self._lanes(near) == lane) & (near["start"] >= end - OVERLAP_NS)).any()
        return found

    def _note(self, places: Array, faults: Array) -> None:
        if len(bad := np.flatnonzero(faults)):
            self._faults.append((places[bad], faults[bad]))

    def _own_faults(self, rows: Array) -> Array:
        faults, is_launched = self._span.faults(rows), rows["launch"] != NO_TIME
        asked_at = np.where(is_launched, rows["launch"], rows["start"])
        # A benchmark's table may rightly end with one long kernel, while nothing else is recorded.
        may_overrun = is_launched | (self._has_steps or bool(self._span.session))
        if (overruns := self._span.overruns(asked_at, rows["end"]) & may_overrun & (faults == Fault.NONE)).any():
            starts_late = self._span.overruns(asked_at, rows["start"])
            faults[overruns] = np.where(starts_late, Fault.OUTSIDE, Fault.OVERRUN)[overruns]
        faults[self._take_no_time(rows) & (faults == Fault.NONE)] = Fault.ZERO
        return faults

    def _take_no_time(self, rows: Array) -> Array:
        """Some formats round short kernels to zero, so a kernel is compared with its other runs."""
        found: Array = rows["end"] == rows["start"]
        if _are_tasks(rows):
            found &= flagged(rows, TaskFlag.COMPUTE | TaskFlag.COLLECTIVE)
        if not found.any():
            return found
        kinds = _kinds(rows)
        alike = np.flatnonzero(np.isin(kinds, kinds[found]) & (rows["end"] >= rows["start"]))
        for _, members in groups(kinds[alike]):
            runs = alike[members]
            durations = rows["end"][runs] - rows["start"][runs]
            found[runs] &= durations.any() and durations[durations > 0].min() >= NEVER_ZERO_NS
        return found

    def _start_too_early(self, rows: Array, is_launched: Array) -> Array:
        """A device's clock may run ahead of the host's. That shows in several launches, and a bad time in one."""
        leads = np.where(is_launched, rows["launch"] - rows["start"], 0)
        if leads.max() > self._lead + MAX_LEAD_NS:
            order = np.flatnonzero(is_launched)[np.argsort(-leads[is_launched], kind="stable")]
            greatest = np.sort(np.unique(rows["launch"][order], return_index=True)[1])[:3]
            self._lead = max(self._lead, int(leads[order[greatest[-1]]]))
        too_early: Array = leads > self._lead + MAX_LEAD_NS
        return too_early

    def _lanes(self, rows: Array) -> Array:
        """A number for each sequence of rows that run one at a time. It is -1 for rows that are in none."""
        streams = rows["stream"].astype(np.int64)
        if not _are_tasks(rows):
            # A group's sends may overlap its receives.
            return np.where((rows["group"] != 0) | (streams != 0), _mixed(streams, rows["group"], rows["op_type"]), -1)

        def is_serial(task_type: int, has_link: bool) -> bool:
            # Old files put the runs of all AI CPUs on one stream.
            return not is_user_range(text := self._strings[task_type]) and (has_link or text != "AI_CPU")

        in_lane = (streams != UNSET) & map_distinct(is_serial, bool, rows["type"], rows["link"] >= 0)
        return np.where(in_lane, _mixed(streams, rows["model"]), -1)

    def _judge(self, entries: Array, final: bool) -> None:
        if not len(entries):
            return
        entries = entries.take(np.argsort(entries["lane"], kind="stable"))
        lanes = np.ascontiguousarray(entries["lane"])
        lane_ends = np.append(np.flatnonzero(lanes[1:] != lanes[:-1]) + 1, len(lanes))
        lane_sizes = np.diff(lane_ends, prepend=0)
        following = lane_ends.repeat(lane_sizes) - np.arange(len(lanes)) - 1
        is_due = (entries["is_judged"] == 0) & (final | (following >= NEIGHBOURS))

        def if_rare(found: Array) -> Array:
            found &= is_due
            if not found.any():
                return found
            counts = np.add.reduceat(found.astype(np.int64), lane_ends - lane_sizes)
            is_rare = counts <= np.maximum(ALWAYS_FAULTY_ROWS, MAX_FAULTY_SHARE * lane_sizes)
            rare: Array = found & is_rare.repeat(lane_sizes)
            return rare

        misplaced = if_rare(out_of_order(entries["asked"], entries["asked_until"], lanes))
        if misplaced.any():
            # Launches are numbered in order, which shows whether the task or its launch has the bad time.
            links = entries["link"]
            fits = (links >= 0) & ~out_of_order(links, np.where(links >= 0, links, NEVER), lanes)
            self._note(entries["place"], misplaced * np.where(fits, Fault.BAD_LAUNCH, Fault.OUT_OF_ORDER))
        next_unit = _next_units(entries["unit"])
        is_other = (lanes[next_unit] == lanes) & (entries["unit"][next_unit] != entries["unit"])
        overlaps = np.where(is_other, entries["end"] - entries["start"][next_unit], 0)
        ends_later = is_other & (entries["end"] > entries["end"][next_unit] + OVERLAP_NS)
        encloses = if_rare(ends_later | _overlap_alone(entries["kind"], overlaps))
        if encloses.any():
            self._enclosing.append((entries["place"][encloses], entries["place"][next_unit[encloses]]))
        entries["is_judged"] |= is_due
        self._waiting = pick(entries, following < (0 if final else 2 * NEIGHBOURS))


def _are_tasks(rows: Array) -> bool:
    return bool(rows.dtype == STAGED_TASK)


def _kinds(rows: Array) -> Array:
    """What the runs of one kernel have in common. Each collective has a name of its own."""
    return rows["name" if _are_tasks(rows) else "op_type"]


def _next_units(units: Array) -> Array:
    """For each entry, the place of the next one in another unit. Those of the last unit get the last place."""
    starts = np.flatnonzero(units[1:] != units[:-1]) + 1
    sizes = np.diff(starts, prepend=0, append=len(units))
    return np.append(starts, len(units) - 1).repeat(sizes)


def _overlap_alone(kinds: Array, overlaps: Array) -> Array:
    """A GPU may start a kernel long before the one that it depends on ends. But then it does so in every layer."""
    is_long: Array = overlaps > LONE_OVERLAP_NS
    if is_long.any():
        overlapping, counts = np.unique(kinds[overlaps > 0], return_counts=True)
        is_long &= np.isin(kinds, overlapping[counts == 1])
    return is_long


def _mixed(*keys: Array) -> Array:
    """One number for several keys. Different keys almost never give the same."""
    mixed: Array = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        mixed = mixed * 0x1_0000_01B3 + key
    mixed &= NEVER - 1
    return mixed


def _units(rows: Array, places: Array) -> Array:
    """The kernels of one launch, such as a graph's, may overlap. So may the subtasks of one task."""
    alone = -1 - 2 * places
    if _are_tasks(rows):
        is_subtask = rows["context"] != UNSET
        if is_subtask.any():
            is_subtask = np.isin(rows["task"], rows["task"][is_subtask])
            alone = np.where(is_subtask, -2 - 2 * rows["task"].astype(np.int64), alone)
    return np.where(rows["link"] >= 0, rows["link"], alone)
