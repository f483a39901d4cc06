"""Columns to Chrome trace events."""

from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import IO, Any

import msgspec
import numpy as np

from ...stream.columns import Array
from ...stream.joins import groups
from ...stream.table import ALWAYS, Spans
from .lanes import Lanes
from .parts import within

FIRST_EXTRA_THREAD = 1 << 30  # above any Linux thread id


class _Slice(msgspec.Struct, tag_field="ph", tag="X", gc=False, omit_defaults=True):
    name: str
    pid: int
    tid: int
    ts: float | str
    dur: float
    args: Any = None
    cat: str | None = None


class _Instant(msgspec.Struct, tag_field="ph", tag="i", gc=False, omit_defaults=True):
    name: str
    pid: int
    tid: int
    ts: float | str
    s: str
    args: Any = None
    cat: str | None = None


class _Counter(msgspec.Struct, tag_field="ph", tag="C", gc=False):
    name: str
    pid: int
    ts: float | str
    args: dict[str, float]


class _FlowStart(msgspec.Struct, tag_field="ph", tag="s", gc=False):
    name: str
    cat: str
    id: int
    pid: int
    tid: int
    ts: float | str


class _FlowEnd(_FlowStart, tag="f"):
    bp: str = "e"


class Events:
    """Times count from `base_ns`. With `vendor`, the file is a bare array whose times are epoch strings.

    `host` is the part of the host's time that the file holds.
    """

    def __init__(
        self, file: IO[bytes], base_ns: int | None, vendor: bool, indent: bool = False, host: Spans = ALWAYS
    ) -> None:
        self.host, self._indent = host, indent
        self._file, self._vendor, self.base_ns = file, vendor, base_ns or 0
        self._encoder, self._buffer = msgspec.json.Encoder(), bytearray()
        self._separator = b"["
        self._flows = self._extra_threads = 0
        if not vendor:
            base = b"" if base_ns is None else b'"baseTimeNanoseconds":%d,' % base_ns
            file.write(b'{"displayTimeUnit":"ns",' + base + b'"traceEvents":')

    def close(self) -> None:
        self._file.write(b"[" * (self._separator == b"[") + (b"]\n" if self._vendor else b"]}\n"))

    def write(self, events: Iterable[object]) -> None:
        if batch := list(events):
            self._encoder.encode_into(batch, self._buffer)
            self._file.write(self._separator)
            self._file.write(
                memoryview(msgspec.json.format(self._buffer) if self._indent else self._buffer)[1 : -1 - self._indent]
            )
            self._separator = b"," if self._indent else b",\n"

    def describe(self, kind: str, pid: int, tid: int, **args: object) -> None:
        self.write([{"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}])

    def times(self, ns: Array) -> list[float] | list[str]:
        if self._vendor:
            return [
                f"{whole}.{part:03}" for whole, part in zip(*(a.tolist() for a in np.divmod(ns, 1000)), strict=True)
            ]
        microseconds: list[float] = ((ns - self.base_ns) / 1000).tolist()
        return microseconds

    def extra_thread(self) -> int:
        self._extra_threads += 1
        return FIRST_EXTRA_THREAD + self._extra_threads

    def flows(self, name: str, category: str, source: "Ends", target: "Ends", wanted: Array, shift: int = 0) -> None:
        """Perfetto drops a flow that runs backward without a word, so none is written."""
        wanted = np.flatnonzero(wanted & (source[2] <= target[2]) & within(source[2] - shift, self.host))
        identities = range(self._flows + 1, self._flows + 1 + len(wanted))
        self._flows += len(wanted)
        for kind, (pid, tid, time) in ((_FlowStart, source), (_FlowEnd, target)):
            places = repeat(pid), tid[wanted].tolist(), self.times(time[wanted])
            self.write(map(kind, repeat(name), repeat(category), identities, *places))


Ends = tuple[int, Array, Array]  # a process, and the thread and time of each flow


class Process:
    """A layer, which appears with its first slice."""

    def __init__(self, events: Events, pid: int, name: str, label: str) -> None:
        self.events, self.pid = events, pid
        self._name, self._label = name, label
        self._has_appeared = False
        self._lanes: dict[int, Lanes] = {}
        self._tids: dict[tuple[int, int], int] = {}

    def slices(
        self, title: str, threads: Array, start: Array, end: Array, names: Array, args: Any = None, cats: Any = None
    ) -> Array:
        """Writes slices that come by start, longer ones first. `title` names threads; returns each slice's tid."""
        tids = threads.astype(np.int64)
        for thread, own in groups(threads):
            self._tid(title, thread, 0)
            if (lanes := self._lanes.setdefault(thread, Lanes()).assign(start[own], end[own])) is not None:
                for lane, members in groups(lanes):
                    tids[own[members]] = self._tid(title, thread, lane)
        durations = ((end - start) / 1000).tolist()
        columns = names.tolist(), repeat(self.pid), tids.tolist(), self.events.times(start), durations
        events: list[Any] = list(map(_Slice, *columns, *(repeat(None) if c is None else c for c in (args, cats))))
        for index in np.flatnonzero(start == end).tolist():
            event = events[index]
            events[index] = _Instant(event.name, event.pid, event.tid, event.ts, "t", event.args, event.cat)
        self.events.write(events)
        return tids

    def counters(self, name: str, times: Array, values: Mapping[str, Array]) -> None:
        if (kept := within(times, self.events.host)).any():
            times, values = times[kept], {key: each[kept] for key, each in values.items()}
            self._appear()
            args = (
                dict(zip(values, row, strict=True)) for row in zip(*(v.tolist() for v in values.values()), strict=True)
            )
            self.events.write(map(_Counter, repeat(name), repeat(self.pid), self.events.times(times), args))

    def _appear(self) -> None:
        if not self._has_appeared:
            self._has_appeared, describe = True, self.events.describe
            describe("process_name", self.pid, 0, name=self._name)
            describe("process_labels", self.pid, 0, labels=self._label)
            describe("process_sort_index", self.pid, 0, sort_index=self.pid)

    def _tid(self, title: str, thread: int, lane: int) -> int:
        self._appear()
        describe = self.events.describe
        if (thread, lane) not in self._tids:
            tid = self._tids[thread, lane] = self.events.extra_thread() if lane else thread
            name = title.replace("{}", str(thread % FIRST_EXTRA_THREAD)) + f" ({lane + 1})" * bool(lane)
            describe("thread_name", self.pid, tid, name=name)
            describe("thread_sort_index", self.pid, tid, sort_index=thread)
        return self._tids[thread, lane]
