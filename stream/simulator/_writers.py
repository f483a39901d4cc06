"""When records reach the disk: the buffering of each real writer.

Encoders append `(time, bytes)` to a writer's `records`, in any order. `drain(until)` promises that nothing earlier than
`until` is still to come, and gives the writes up to that time; `close(at)` gives the rest.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import TypeVar

from ._clock import MS
from ._job import Write

STDIO_BLOCK = 4096
OVERSHOOT = 24
"""The driver does not cut on record edges, so device slices end this far past their limit, inside a record."""

_Record = TypeVar("_Record", tuple[int, bytes], tuple[int, bytes, str])
_time = itemgetter(0)


def _take(records: list[_Record], until: int) -> list[_Record]:
    records.sort(key=_time)
    count = bisect_left(records, until, key=_time)
    taken = records[:count]
    del records[:count]
    return taken


def _polls(records: list[_Record], until: int, period: int) -> Iterator[tuple[int, list[_Record]]]:
    """What a thread that wakes every `period` finds, and when."""
    taken = _take(records, until // period * period)
    first = 0
    while first < len(taken):
        at = (taken[first][0] // period + 1) * period
        last = bisect_left(taken, at, first, key=_time)
        yield at, taken[first:last]
        first = last


class _Slices:
    def __init__(self, stem: str, limit: int) -> None:
        self.records: list[tuple[int, bytes]] = []
        self._stem = stem
        self._limit = limit
        self._number = 0
        self._size = 0

    def _append(self, at: int, data: bytes, *, flush: bool = False) -> Iterator[Write]:
        path = f"{self._stem}.slice_{self._number}"
        if data:
            self._size += len(data)
            yield Write(at, path, data)
        if self._size and (flush or self._size >= self._limit):
            yield Write(at, f"{path}.done", f"filesize:{self._size}\nstarttime:0\nendtime  :0\n\n".encode())
            self._number += 1
            self._size = 0


class HostSlices(_Slices):
    """Whole records, appended every `period`."""

    def __init__(self, stem: str, limit: int, period: int = MS) -> None:
        super().__init__(stem, limit)
        self._period = period

    def drain(self, until: int) -> Iterator[Write]:
        for at, records in _polls(self.records, until, self._period):
            yield from self._append(at, b"".join([data for _, data in records]))

    def close(self, at: int) -> Iterator[Write]:
        yield from self.drain(at)
        yield from self._append(at, b"".join([data for _, data in _take(self.records, at)]), flush=True)


class DeviceSlices(_Slices):
    """Nothing until a whole slice has gathered.

    `number` writes the rolling counter into records, given how many came before: only here is their order known.
    """

    def __init__(self, stem: str, limit: int, number: Callable[[bytearray, int], None] | None = None) -> None:
        super().__init__(stem, limit)
        self.discard_before = 0
        """A slice that fills before this time is never written."""
        self._stamp = number
        self._count = 0
        self._held = bytearray()

    def drain(self, until: int) -> Iterator[Write]:
        taken = _take(self.records, until)
        if not taken:
            return
        fresh = bytearray().join([data for _, data in taken])
        if self._stamp:
            self._stamp(fresh, self._count)
        self._count += len(taken)
        record_bytes = len(taken[0][1])
        self._held += fresh
        burst = self._limit + OVERSHOOT
        while len(self._held) >= burst:
            at = taken[-1 - (len(self._held) - burst) // record_bytes][0]
            if at >= self.discard_before:
                yield from self._append(at, bytes(self._held[:burst]))
            del self._held[:burst]

    def close(self, at: int) -> Iterator[Write]:
        yield from self.drain(at)
        yield from self._append(at, bytes(self._held), flush=True)


class FrameworkQueue:
    """One queue for all of a process's binary files. A record is `(time, bytes, path)`."""

    def __init__(self, threshold: int, *, torn: bool) -> None:
        self.records: list[tuple[int, bytes, str]] = []
        self._threshold = threshold
        self._block = STDIO_BLOCK if torn else 1
        self._queued = 0
        self._held: dict[str, bytearray] = {}

    def drain(self, until: int) -> Iterator[Write]:
        for at, records in _polls(self.records, until, MS):
            self._hold(records)
            if self._queued > self._threshold:
                yield from self._empty(at, self._block)

    def close(self, at: int) -> Iterator[Write]:
        yield from self.drain(at)
        self._hold(_take(self.records, at))
        yield from self._empty(at, 1)

    def discard(self, before: int) -> None:
        _take(self.records, before)

    def _hold(self, records: list[tuple[int, bytes, str]]) -> None:
        self._queued += len(records)
        held = self._held
        for _, data, path in records:
            if path not in held:
                held[path] = bytearray()
            held[path] += data

    def _empty(self, at: int, block: int) -> Iterator[Write]:
        self._queued = 0
        for path, held in self._held.items():
            if size := len(held) // block * block:
                yield Write(at, path, bytes(held[:size]))
                del held[:size]
