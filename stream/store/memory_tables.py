"""What is known of a capture's memory. Amounts are bytes, and UNKNOWN where the source does not say."""

from collections.abc import Collection, Iterator
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from ..columns.external_sort import Sorter
from ..columns.joins import groups
from ..columns.rows import NEVER, Array, columns, convert, pick
from ..columns.scratch import Spool
from .clock import Clock

UNKNOWN = -1
CPU = -2  # in place of a device's number
MAX_DEVICE = 9999
MAX_MODULE = 4095
KB, MB = 1024, 1024 * 1024
MINDSPORE_MB = 1000 * KB  # only in its memory_record.csv
GE_PREFIX = "cann::"
TOTALS = "allocated", "reserved", "active"


class Pool(IntEnum):
    """Whose memory a row describes."""

    FRAMEWORK = 0
    GE = 1
    WORKSPACE = 2
    STAND_IN = 3  # the totals in MindSpore's allocation records, for when the file that comes at stop never did
    PROCESS = 4  # from here on, rows are samples and no allocator's totals
    DEVICE = 5
    OTHER = 6  # told by the row's `name`


class Action(IntEnum):
    ALLOCATE = 0
    RELEASE = 1  # torch's tensor lets go of its block
    REUSE = 2  # no stream uses that block any more
    FREE = 3  # an allocator that does not tell the two apart


def _with_totals(i8: str = "", u4: str = "", u1: str = "") -> np.dtype[Any]:
    # `is_local`: the device is numbered among those that the process sees.
    return columns(
        i8=f"start allocated reserved active stream {i8}", u4=f"name {u4}", i2="device", u1=f"pool is_local {u1}"
    )


RECORD = _with_totals()
# A release belongs to the allocation before it with the same pool, device, address and `owner`.
EVENT = _with_totals("address size owner", "thread", "action")
# `end` and `active_end` are NEVER without a release.
ALLOCATION = _with_totals("address size end active_end end_allocated end_reserved end_active")
MODULE = columns(i8="start reserved place", u4="name module", i2="device")
_GAUGES: dict[int, dict[str, str]] = {
    Pool.FRAMEWORK: {total: total for total in TOTALS},
    Pool.PROCESS: {"process": "reserved"},
    Pool.DEVICE: {"device": "reserved"},
}


def blank(dtype: np.dtype[Any], count: int) -> Array:
    """Rows of which nothing is known yet."""
    rows = np.zeros(count, dtype)
    for name in dtype.names or ():
        if name.removeprefix("end_") in (*TOTALS, "stream", "device", "size"):
            rows[name] = UNKNOWN
        elif name.endswith("end"):
            rows[name] = NEVER
    return rows


def device_numbers(stated: Array) -> Array:
    return np.where((stated >= 0) & (stated <= MAX_DEVICE), stated, UNKNOWN)


class Memory:
    """The exports repeat each other and the raw files, so each pool's rows come from the first `source` that has any.

    Most captures have no memory records, so the scratch files are made on demand.
    """

    def __init__(self, spool: Spool) -> None:
        self.clock = Clock()  # of the framework's rows
        self.devices: Collection[int] = ()  # the capture's own
        self.has_events = self.has_allocations = False
        self._has_samples = self._has_records = self._has_modules = False
        self._spool = spool
        self._sources: dict[tuple[str, int], str] = {}
        self._latest: dict[tuple[int, int], np.void] = {}  # by pool and device
        self._peaks: dict[int | None, int] = {}
        self._named_devices: set[int] = set()

    @cached_property
    def events(self) -> Sorter:
        return Sorter(self._spool, EVENT)

    @cached_property
    def allocations(self) -> Sorter:
        """Those that a table states. The rest are still to be paired from `events`."""
        return Sorter(self._spool, ALLOCATION)

    @cached_property
    def _samples(self) -> Sorter:
        return Sorter(self._spool, RECORD)

    @cached_property
    def _records(self) -> Sorter:
        return Sorter(self._spool, RECORD)

    @cached_property
    def _modules(self) -> Sorter:
        return Sorter(self._spool, MODULE, "place")

    def add_events(self, source: str, events: Array) -> None:
        if len(events := self._own("allocations", source, events)):
            self.has_events = True
            self.events.add(events)

    def add_allocations(self, source: str, allocations: Array) -> None:
        if len(allocations := self._own("allocations", source, allocations)):
            self.has_allocations = True
            self.allocations.add(allocations)

    def add_records(self, source: str, rows: Array) -> None:
        records = self._own("records", source, convert(rows, RECORD))
        pools = records["pool"]
        by_driver = (pools == Pool.PROCESS) | (pools == Pool.DEVICE)
        # The vendor fills these with zeros.
        records["active"][by_driver | (pools == Pool.GE)] = records["allocated"][by_driver] = UNKNOWN
        for pool, members in groups(pools):
            self._follow(Pool.FRAMEWORK if pool == Pool.STAND_IN else pool, records.take(members))
        if len(samples := pick(records, pools >= Pool.PROCESS)):
            self._has_samples = True
            self._samples.add(samples)
        if len(records := pick(records, pools < Pool.PROCESS)):
            self._has_records = True
            self._records.add(records)

    def add_modules(self, source: str, rows: Array) -> None:
        if len(rows) and self._sources.setdefault(("modules", 0), source) == source:
            # By module and then by time, in a key that few rows share.
            rows["place"] = np.minimum(rows["module"], MAX_MODULE).astype(np.int64) << 48 | rows["start"] >> 14
            self._has_modules = True
            self._modules.add(rows)

    def records(self) -> Iterator[Array]:
        """The allocators' totals, in time order."""
        for rows in self._records.batches(split_equal=True) if self._has_records else ():
            stands_in = rows["pool"] == Pool.STAND_IN
            if ("records", Pool.FRAMEWORK) in self._sources:
                rows = pick(rows, ~stands_in)
            else:
                rows["pool"][stands_in] = Pool.FRAMEWORK
            if len(rows):
                yield self.placed(rows.take(np.lexsort((rows["pool"], rows["start"]))))

    def samples(self) -> Iterator[Array]:
        return map(self.placed, self._samples.batches(split_equal=True) if self._has_samples else ())

    def modules(self) -> Iterator[Array]:
        for rows in self._modules.batches(split_equal=True) if self._has_modules else ():
            yield rows.take(np.lexsort((rows["start"], rows["place"])))

    def placed(self, rows: Array) -> Array:
        """Gives the framework's rows the number that CANN has for the capture's only device."""
        if len(self.devices) == 1:
            rows["device"][rows["is_local"] > 0] = next(iter(self.devices))
        elif len(self._named_devices) == 1:
            rows["device"][(rows["is_local"] > 0) & (rows["device"] == UNKNOWN)] = next(iter(self._named_devices))
        return rows

    def latest(self, device: int | None) -> dict[str, int]:
        """By kind: allocated, reserved, active, peak_allocated, process and device. Unknown kinds are absent."""
        is_only = device is None or len(self.devices) <= 1
        peak = max(self._peaks.values(), default=UNKNOWN) if is_only else self._peaks.get(device, UNKNOWN)
        found = {"peak_allocated": peak}
        for (pool, number), row in sorted(self._latest.items(), key=lambda item: int(item[1]["start"])):
            if is_only or number == device:
                found |= {kind: int(row[column]) for kind, column in _GAUGES[pool].items()}
        return {kind: amount for kind, amount in found.items() if amount >= 0}

    def _own(self, table: str, source: str, rows: Array) -> Array:
        pools = np.flatnonzero(np.bincount(rows["pool"])).tolist()
        own = [pool for pool in pools if self._sources.setdefault((table, pool), source) == source]
        return rows if own == pools else pick(rows, np.isin(rows["pool"], own))

    def _follow(self, pool: int, records: Array) -> None:
        for device, members in groups(records["device"]):
            self._named_devices |= {device} - {UNKNOWN}
            times = records["start"][members]
            last = records[members[times == times.max()][-1]].copy()
            known = self._latest.get((pool, device))
            if pool in _GAUGES and (known is None or known["start"] <= last["start"]):
                self._latest[pool, device] = last
            if pool == Pool.FRAMEWORK:
                self._peaks[device] = int(records["allocated"][members].max(initial=self._peaks.get(device, UNKNOWN)))
