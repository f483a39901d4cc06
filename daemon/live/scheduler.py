"""Decides which captures are read or written now, and gives each a short turn.

Reading and writing have separate queues and limits, so that final files never delay metrics. Captures that are being
recorded are read at once. Those that were whole when they were found wait in lanes, and each lane works on one at a
time. So a large capture or a backlog holds up only its own kind.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from enum import Enum, auto
from math import inf

from ..discovery.names import CaptureName, window_order
from ..system.clock import Clock
from .capture import Capture
from .catalog import Entry
from .lifecycle import State

TURN_SECONDS = 0.03
WRITING_SECONDS = 0.5  # The longest that live captures keep final files from a turn.
MAX_OPEN = 128
MAX_OPEN_IN_A_LANE = 32  # For each lane but the live one, so that places are always left for that.
MAX_FINALIZING = 64  # Each holds its scratch files. Any more are read again later.
MAX_FINALIZING_FOR_BACKLOG = 3  # The backlog is not read faster than it is written.
MAX_LOADED_BACKLOG = 200
LARGE_BYTES = 32 << 20
FRESH_SECONDS = 10  # A whole capture that has not changed for longer belongs to the backlog.
SILENT_SECONDS = 15  # An open capture that has been silent for longer gives its place to one that waits.
OVERTAKE_SECONDS = 3  # A window that has been silent for longer holds up no later one.


class Lane(Enum):
    LIVE = auto()
    SMALL = auto()
    LARGE = auto()
    BACKLOG = auto()


class _Queue:
    """First in, first out within a run. The runs take turns."""

    def __init__(self) -> None:
        self._by_run: dict[str, dict[Entry, None]] = {}
        self._run_of: dict[Entry, str] = {}

    def __len__(self) -> int:
        return len(self._run_of)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._run_of)

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._run_of

    def add(self, entry: Entry, run: str) -> None:
        self._by_run.setdefault(run, {})[entry] = None
        self._run_of[entry] = run

    def discard(self, entry: Entry) -> None:
        if (run := self._run_of.pop(entry, None)) is not None:
            del self._by_run[run][entry]
            if not self._by_run[run]:
                del self._by_run[run]
            if not self._run_of:
                self._run_of = {}  # A dict never shrinks.

    def pop(self) -> Entry:
        run = next(iter(self._by_run))
        self._by_run[run] = self._by_run.pop(run)
        entry = next(iter(self._by_run[run]))
        self.discard(entry)
        return entry

    def sort(self) -> None:
        for run, entries in self._by_run.items():
            self._by_run[run] = dict.fromkeys(sorted(entries, key=lambda entry: window_order(entry.source)))


class Scheduler:
    """`load` gives an entry's capture, or None if it is gone. `guard` catches the errors of one look at an entry."""

    def __init__(
        self,
        clock: Clock,
        load: Callable[[Entry], Capture | None],
        guard: Callable[[Entry], AbstractContextManager[None]],
    ) -> None:
        self._clock, self._load, self._guard = clock, load, guard
        self._queues = {lane: _Queue() for lane in Lane}
        self._reading: dict[Capture, Lane] = {}
        self._writing: dict[Capture, bool] = {}  # In order of arrival, with whether each is large.
        self._has_started = False
        self._written_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._reading or self._writing or any(self._queues.values()))

    @property
    def has_backlog(self) -> bool:
        return bool(self._queues[Lane.BACKLOG])

    @property
    def due(self) -> float:
        """When there will be work, in monotonic seconds."""
        if self.is_idle:
            return inf
        if self._writing or any(self._queues[lane] and self._has_place(lane) for lane in Lane):
            return -inf
        readings = [capture.open for capture in self._reading if capture.open]
        return min((-inf if reading.is_in_turn else reading.due for reading in readings), default=inf)

    def open_captures(self) -> list[Capture]:
        return [*self._reading, *self._writing]

    def start(self) -> None:
        """Call it after the first scan. Baselines follow time, and rank0_start10 is found before rank0_start9."""
        self._has_started = True
        for queue in self._queues.values():
            queue.sort()

    def lag_seconds(self) -> float:
        """How long ago the slowest capture with news was last read to its end."""
        queued = (entry.capture for lane in Lane if lane is not Lane.BACKLOG for entry in self._queues[lane])
        times = [each.caught_up_at for each in (*self._reading, *queued) if each and not each.claim.is_old]
        return self._clock.monotonic() - min(times) if times else 0

    def enqueue(self, capture: Capture) -> None:
        self._queues[self._lane_of(capture)].add(capture.entry, capture.named.run)

    def is_far_back(self, entry: Entry) -> bool:
        """Whether a capture that has just been queued will wait so long that it should be unloaded."""
        backlog = self._queues[Lane.BACKLOG]
        return len(backlog) > MAX_LOADED_BACKLOG and entry in backlog

    def enqueue_for_writing(self, capture: Capture) -> None:
        assert capture.open
        self._writing[capture] = capture.open.bytes_read > LARGE_BYTES
        if len(self._writing) > MAX_FINALIZING:
            capture.pause(lambda: len(self._writing) < MAX_FINALIZING_FOR_BACKLOG)

    def remove(self, entry: Entry) -> None:
        for queue in self._queues.values():
            queue.discard(entry)
        if entry.capture:
            self._reading.pop(entry.capture, None)
            self._writing.pop(entry.capture, None)

    def work(self) -> None:
        """Give each capture that is due one turn."""
        if self.is_idle:
            return
        self._admit()
        self._read_in_window_order()
        is_behind = self._is_busy(Lane.LIVE)
        if self._writing and (not is_behind or self._clock.monotonic() > self._written_at + WRITING_SECONDS):
            # Each size has its own turn, so that short windows do not pile up behind a large trace.
            for is_large in (False, True):
                self._write_in_order([capture for capture, own in self._writing.items() if own == is_large])
            self._written_at = self._clock.monotonic()

    def _lane_of(self, capture: Capture) -> Lane:
        is_fresh, is_whole = capture.idle_seconds <= FRESH_SECONDS, capture.signature.has_end_marker
        if is_fresh and not is_whole:
            return Lane.LIVE
        # A job with long steps is silent between its flushes.
        may_be_live = not is_whole and capture.idle_seconds < capture.shared.registry.config.quiet_seconds
        if is_fresh or may_be_live:
            return Lane.LARGE if capture.signature.bytes > LARGE_BYTES else Lane.SMALL
        return Lane.BACKLOG

    def _admit(self) -> None:
        for lane, queue in self._queues.items():
            if queue and self._is_full(lane):
                self._displace_the_most_silent(lane)
            until = self._clock.monotonic() + TURN_SECONDS
            while queue and self._has_place(lane) and self._clock.monotonic() < until:
                entry = queue.pop()
                with self._guard(entry):
                    self._start_reading(entry, lane)

    def _start_reading(self, entry: Entry, lane: Lane) -> None:
        if (capture := self._load(entry)) is None:
            return
        if lane in (Lane.SMALL, Lane.LARGE) and self._lane_of(capture) is Lane.BACKLOG:
            self._queues[Lane.BACKLOG].add(entry, capture.named.run)
            return
        capture.start()
        self._reading[capture] = lane

    def _has_place(self, lane: Lane) -> bool:
        if self._is_full(lane):
            return False
        if lane is Lane.BACKLOG and len(self._writing) >= MAX_FINALIZING_FOR_BACKLOG:
            return False
        return lane is Lane.LIVE or (self._has_started and not self._is_busy(lane))

    def _is_full(self, lane: Lane) -> bool:
        return len(self._reading) >= MAX_OPEN or self._is_at_its_own_limit(lane)

    def _is_at_its_own_limit(self, lane: Lane) -> bool:
        return lane is not Lane.LIVE and list(self._reading.values()).count(lane) >= MAX_OPEN_IN_A_LANE

    def _is_busy(self, lane: Lane) -> bool:
        return any(own is lane and capture.open and capture.open.is_in_turn for capture, own in self._reading.items())

    def _displace_the_most_silent(self, lane: Lane) -> None:
        """Killed jobs stay open for `quiet_seconds`, and must not keep live ones out for that long."""
        is_any_lane = not self._is_at_its_own_limit(lane)
        silent = {
            capture: capture.open.silent_seconds
            for capture, own in self._reading.items()
            if capture.open and not capture.open.is_in_turn and (is_any_lane or own is lane)
        }
        capture = max(silent, key=silent.__getitem__, default=None)
        if capture and capture.open and silent[capture] > SILENT_SECONDS:
            with self._guard(capture.entry):
                capture.pause(capture.open.until_there_is_news())

    def _read_in_window_order(self) -> None:
        """Baselines follow time, so a window's steps wait for those of its process's earlier windows."""
        still_open: set[CaptureName] = set()
        for capture in sorted((*self._reading, *self._queued_siblings()), key=lambda capture: capture.order):
            if capture in self._reading and (reading := capture.open):
                reading.set_follows_open_window(capture.named in still_open)
                if reading.is_in_turn or reading.due <= self._clock.monotonic():
                    self._give_turn(capture)
                is_due = capture.state is State.OPEN and (reading.is_in_turn or reading.idle_seconds < OVERTAKE_SECONDS)
            else:
                is_due = capture.state is State.WAITING
            if capture.named.pid and is_due:
                still_open.add(capture.named)

    def _queued_siblings(self) -> list[Capture]:
        """The fresh captures that wait for a place, of the processes that are being read."""
        if not (names := {capture.named for capture in self._reading}):
            return []
        queued = (entry.capture for lane in (Lane.LIVE, Lane.SMALL) for entry in self._queues[lane])
        return [each for each in queued if each and each.named in names and each.idle_seconds <= FRESH_SECONDS]

    def _write_in_order(self, captures: list[Capture]) -> None:
        until = self._clock.monotonic() + TURN_SECONDS
        for capture in captures:
            self._give_turn(capture)
            if self._clock.monotonic() > until:
                return

    def _give_turn(self, capture: Capture) -> None:
        until = self._clock.monotonic() + TURN_SECONDS
        with self._guard(capture.entry):
            while capture.open and capture.open.advance() and self._clock.monotonic() < until:
                pass
