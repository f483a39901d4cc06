"""The daemon's loop. One thread finds captures, reads them and writes their files, in short turns.

Each round takes in what the scanner has found, rechecks some closed captures, and lets the scheduler give out turns.
"""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf

from ..config import Config
from ..discovery.paths import latest_change
from ..discovery.sources import Source, walk
from ..discovery.worker_filter import is_wanted
from ..system.clock import SYSTEM_CLOCK, Clock
from ..system.malloc import return_freed_memory
from ..system.safe_text import describe
from .capture import Capture, Shared, settings_of
from .catalog import Catalog, Entry, place_of
from .ledger_claims import Ledgers
from .lifecycle import SCHEDULED, Event, State
from .rechecks import Rechecks, may_rest
from .retention import Outputs
from .scanner import Scanner
from .scheduler import TURN_SECONDS, Scheduler
from .series_registry import Registry
from .state_db import SavedCapture, StateFile

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05  # While captures are open, file events are collected this often.
HOUSEKEEPING_SECONDS = 0.25
IDLE_SECONDS = 1  # Merely waking up four times a second would take half of an idle daemon's CPU time.
SAVE_SECONDS = 2
HELD_SECONDS = 2
HELD_AT_ONCE = 32
TRIM_SECONDS = 4  # After this long with no work, freed memory is given back.
TIDY_SECONDS = 3600
STUCK_SECONDS = 120


class Service:
    def __init__(self, config: Config, state: StateFile, clock: Clock = SYSTEM_CLOCK) -> None:
        self.registry = Registry(config, state, clock)
        self.stopping = threading.Event()
        self._clock = clock
        self._catalog = Catalog(self._route)
        self._scheduler = Scheduler(clock, self._load, self._guard)
        self._rechecks = Rechecks(clock, self._catalog, self._look_into, self._guard)
        self._scanner = Scanner(config, self._catalog, clock)
        self._outputs = Outputs(lambda: self.registry.config, self._scratch_bytes)
        self._shared = Shared(self.registry, self._catalog, Ledgers(self.registry), self._outputs)
        self._is_starting = True
        self._last_error = ""
        self._round_began = clock.monotonic()
        self._housekeeping_due = self._save_due = self._held_due = self._tidy_due = -inf
        self._trim_due = inf
        self._most_loaded = 0
        with self._guard(None):
            self._outputs.clear_scratch()

    @property
    def is_healthy(self) -> bool:
        return self._clock.monotonic() - self._round_began < STUCK_SECONDS

    @property
    def is_ready(self) -> bool:
        return not self._is_starting and not self.stopping.is_set()

    def captures(self) -> list[Capture]:
        """The loaded ones: all but the oldest of a large number. Any thread may call this."""
        return list(self._catalog.loaded.copy().values())

    def run(self, each_round: Callable[[], None] = lambda: None) -> None:
        try:
            while not self.stopping.is_set():
                with self._guard(None):
                    each_round()
                if (seconds := self.run_round()) > 0:
                    self._sleep(seconds)
        finally:
            self.close()

    def run_round(self) -> float:
        """Do what is due now. Returns the seconds until more will be, unless a file event comes first."""
        self._round_began = self._clock.monotonic()
        for part in (self._find_captures, self._recheck, self._scheduler.work, self._keep_house):
            with self._guard(None):
                part()
        self._publish_counts()
        now, scan_due = self._clock.monotonic(), self._scanner.due
        if scan_due > now and self.registry.config.rescan_seconds >= IDLE_SECONDS:
            scan_due = inf  # It begins in the next round for housekeeping, which saves waking up for it.
        return max(0, min(scan_due, self._rechecks.due, self._scheduler.due, self._housekeeping_due) - now)

    def close(self) -> None:
        self._scanner.close()
        for capture in self._scheduler.open_captures():
            with self._guard(None):
                capture.close()
        for entry in list(self._catalog.loaded):
            self._catalog.unload(entry)
        self.registry.close()

    def reconfigure(self, config: Config) -> None:
        """Call it between rounds. Captures that are open go on as they began, and closed ones stay closed."""
        earlier = self.registry.config
        self.registry.reconfigure(config)
        if all(getattr(config, key) == getattr(earlier, key) for key in ("watches", "rescan_seconds", "workers")):
            return
        self._scanner.close()
        self._scanner = Scanner(config, self._catalog, self._clock)
        roots = [os.path.realpath(watch.path) for watch in config.watches]
        for entry in self._catalog:
            with self._guard(entry):
                source = entry.source
                if not (any(map(source.folder.is_relative_to, roots)) and is_wanted(source, config.workers)):
                    self._remove(entry)
                elif entry.capture and entry.state is not State.WAITING:
                    self._scanner.follow(source, appends=entry.state not in SCHEDULED)

    @contextmanager
    def _guard(self, entry: Entry | None) -> Iterator[None]:
        """The one place that catches errors, so that no folder can stop the daemon or hold up other captures."""
        try:
            yield
        except Exception as error:
            message = f"{entry.source.folder}: {describe(error)}" if entry else describe(error)
            if message != self._last_error:
                self._last_error = message
                log.error("%s", message, exc_info=not isinstance(error, OSError | sqlite3.Error))
            if entry and entry in self._catalog:
                self.registry.figures.failures += 1
                with self._guard(None):
                    if entry.capture:
                        entry.capture.fail(error)
                    else:
                        self._remove(entry)  # The next scan finds it again.

    def _sleep(self, seconds: float) -> None:
        if not self._scheduler.is_idle:
            time.sleep(min(seconds, POLL_SECONDS))
        elif self._scanner.wait(seconds):
            time.sleep(POLL_SECONDS)  # More events follow the first.

    def _find_captures(self) -> None:
        for source in self._scanner.hinted():
            with self._guard(None):
                if (entry := self._found(source)) and entry.state not in SCHEDULED:
                    self._rechecks.hasten(entry)
        for source in self._scanner.scan(TURN_SECONDS):
            with self._guard(None):
                is_new = self._catalog.find(source) is None
                if is_new and self._is_starting and self._rest_if_unchanged(source):
                    continue
                if self._found(source) and is_new:
                    self._scanner.note_new_in_scan()
        if self._is_starting and self._scanner.has_scanned:
            self._scheduler.start()
            self._scanner.to_look_into += self._catalog.latest_resting()
            self._publish_counts()
            self._is_starting = False

    def _recheck(self) -> None:
        until = self._clock.monotonic() + TURN_SECONDS
        queue = self._scanner.to_look_into
        while queue and self._clock.monotonic() < until:
            if (entry := queue.pop()) in self._catalog:
                with self._guard(entry):
                    self._look_into(entry)
        self._rechecks.work(self._scanner.share)

    def _rest_if_unchanged(self, source: Source) -> bool:
        """After a restart, file an old window as it was saved. That is quicker than loading it."""
        config = self.registry.config
        closed = saved.closed if source.is_window and (saved := self.registry.state.capture(source)) else None
        if not (closed and closed.settings == settings_of(config) and is_wanted(source, config.workers)):
            return False
        state, idle_seconds = State(closed.state), self._clock.time() - self._clock.file_time(closed.changed_ns)
        if closed.denied or not may_rest(state, idle_seconds, config.forget_seconds):
            return False
        if not 0 < (changed_ns := latest_change(source.folder)) <= closed.changed_ns:
            return False
        entry = self._catalog.add(source, state, predates_start=False)
        entry.resting_ns = changed_ns
        entry.needed_bytes, entry.scratch_bytes = closed.needed_bytes, closed.scratch_bytes
        self._scanner.unfollow(source, is_followed=False)
        return True

    def _found(self, source: Source) -> Entry | None:
        """Bring the catalog up to date with a capture that is on the disk."""
        if (entry := self._catalog.find(source)) is None:
            return self._add(source) if is_wanted(source, self.registry.config.workers) else None
        if (capture := self._load(entry)) is None:
            return None
        if source == (known := capture.source):
            return entry
        if _has_gained(source, known):
            # An open capture whose PROF folder was replaced is finished first. A later scan finds the new one.
            if not (capture.open and known.prof and known.prof != source.prof):
                # A PROF folder and the folder around it may have been taken for two captures.
                if (other := self._catalog.at(place_of(source))) and other is not entry:
                    self._remove(other)
                capture.set_source(source)
                capture.stop(Event.CHANGED)
        elif known.prof and not source.prof and entry.state not in SCHEDULED:
            capture.set_source(source)  # Deleting raw files is no news.
            capture.save()
        return entry

    def _add(self, source: Source) -> Entry:
        saved = self.registry.state.capture(source)
        closed = saved.closed if saved else None
        if saved and closed and closed.settings != settings_of(self.registry.config):
            saved, closed = SavedCapture(saved.ledger_id), None
        state = State(closed.state) if closed else State.WAITING
        entry = self._catalog.add(source, state, predates_start=not self._scanner.has_scanned)
        if closed:
            entry.needed_bytes, entry.scratch_bytes = closed.needed_bytes, closed.scratch_bytes
        with self._guard(entry):
            capture = self._attach(entry, source, saved)
            if closed and capture.has_grown_since_saved:
                capture.stop(Event.CHANGED)
            else:
                self._route(entry)
            if entry.state is State.WAITING and source.is_window and self._scheduler.is_far_back(entry):
                self._unload(entry)
        return entry

    def _load(self, entry: Entry) -> Capture | None:
        """The entry's capture, or None if that turns out to be gone."""
        if entry.capture:
            return entry.capture
        if not (source := entry.source).exists():
            self._remove(entry)
            return None
        capture = self._attach(entry, source, self.registry.state.capture(source))
        if entry.state is not State.WAITING:
            if capture.has_grown_since_saved:
                capture.stop(Event.CHANGED)
            else:
                self._route(entry)
        return capture

    def _attach(self, entry: Entry, source: Source, saved: SavedCapture | None) -> Capture:
        self._catalog.load(entry, capture := Capture(entry, source, self._shared, saved))
        return capture

    def _route(self, entry: Entry) -> None:
        """Hand an entry to whatever looks after its present state."""
        self._scheduler.remove(entry)
        self._rechecks.remove(entry)
        self._trim_due = self._clock.monotonic() + TRIM_SECONDS
        capture = entry.capture
        assert capture
        if entry.state is State.WAITING:
            self._scheduler.enqueue(capture)
        elif entry.state is State.OPEN:
            self._scanner.follow(capture.source, appends=False)
        elif entry.state is State.FINALIZING:
            self._scheduler.enqueue_for_writing(capture)
        else:
            entry.resting_ns = 0
            self._rechecks.add(capture)
            self._scanner.follow(capture.source, appends=True)

    def _look_into(self, entry: Entry) -> None:
        """The entry may be gone, or has changed while it rested, or should be loaded."""
        source = entry.source
        if not source.exists():
            self._remove(entry)
        elif latest_change(source.folder) and self._load(entry):
            if entry.state not in SCHEDULED:
                self._rechecks.hasten(entry)
            for found in filter(None, walk(source.folder, lambda _: None)):
                self._found(found)

    def _remove(self, entry: Entry) -> None:
        if entry.state is State.HELD:
            log.warning("%s is no longer watched or there, and its final files were never written", entry.place)
        self._scheduler.remove(entry)
        self._rechecks.remove(entry)
        capture = entry.capture
        self._catalog.remove(entry)
        if capture:
            capture.close(is_unreadable=entry.state is State.OPEN and capture.source.exists())

    def _unload(self, entry: Entry) -> None:
        self._scanner.unfollow(entry.source)
        self._catalog.unload(entry)

    def _keep_house(self) -> None:
        if (now := self._clock.monotonic()) < self._housekeeping_due:
            if not self._scheduler.is_idle:
                self._housekeeping_due = min(self._housekeeping_due, now + HOUSEKEEPING_SECONDS)
            return
        self._housekeeping_due = now + (IDLE_SECONDS if self._scheduler.is_idle else HOUSEKEEPING_SECONDS)
        if now >= self._save_due:
            self._save_due = now + SAVE_SECONDS
            self.registry.save()
        self.registry.keep_house()
        self._free_memory(now)
        if not self._is_starting and now >= self._tidy_due:
            self._tidy_due, self._trim_due = now + TIDY_SECONDS, now + TRIM_SECONDS
            with suppress(sqlite3.Error):
                self.registry.state.forget_the_long_gone(self._catalog.has_key, self._clock.time())
        self._outputs.keep_house()
        if self._catalog.counts[State.HELD] and now >= self._held_due and not self._scheduler.has_backlog:
            self._held_due = now if self._release_held() else now + HELD_SECONDS

    def _release_held(self) -> bool:
        """Queue some of the held captures that there is space for now. Returns whether there were any."""
        if not self._outputs.has_space(0):
            return False
        held = sorted(
            (each for each in self._catalog if each.state is State.HELD),
            key=lambda each: each.needed_bytes + each.scratch_bytes,
        )
        needed_bytes, has_released = 0, False
        for entry in held[:HELD_AT_ONCE]:
            if not self._outputs.has_space(needed_bytes + entry.needed_bytes, entry.scratch_bytes):
                continue
            needed_bytes += entry.needed_bytes
            has_released = True
            with self._guard(entry):
                if (capture := self._load(entry)) and entry.state is State.HELD:
                    capture.stop(Event.RETRY)
        return has_released

    def _free_memory(self, now: float) -> None:
        if self._rechecks.has_new_resting:
            self._rechecks.has_new_resting = False
            for entry in self._catalog.surplus():
                self._unload(entry)
                self._trim_due = now + TRIM_SECONDS
        loaded = len(self._catalog.loaded) + len(self.registry.series)
        self._most_loaded = max(self._most_loaded, loaded)
        if loaded < self._most_loaded / 2 or (now > self._trim_due and self._scheduler.is_idle):
            self._most_loaded, self._trim_due = loaded, inf
            return_freed_memory()

    def _scratch_bytes(self) -> int:
        return sum(capture.open.scratch_bytes_on_disk for capture in self._scheduler.open_captures() if capture.open)

    def _publish_counts(self) -> None:
        counts = dict.fromkeys((state.public_name for state in State), 0)
        for state, count in self._catalog.counts.items():
            counts[state.public_name] += count
        self.registry.figures.captures = counts
        self.registry.figures.lag_seconds = self._scheduler.lag_seconds()


def _has_gained(source: Source, before: Source) -> bool:
    """Whether more of a capture is there now. A folder that is being deleted has less."""
    if source.folder != before.folder:
        return before.folder == before.prof
    if before.prof and not source.prof:
        return False
    return source.shared or not before.shared
