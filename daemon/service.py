"""The daemon's loop. One thread does all the work, in short turns, so that no capture holds up the others."""

import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import chain
from math import inf
from pathlib import Path

from .capture import Capture, State
from .config import Config
from .discovery import Source
from .finder import Finder
from .ledger import Ledger
from .memory import return_freed_memory
from .naming import Named
from .outputs import Outputs
from .recognition import Inodes, stored
from .registry import Registry
from .state import SavedCapture, StateFile
from .workers import is_wanted

TURN_SECONDS = 0.03
IDLE_SECONDS = 0.05
HOUSEKEEPING_SECONDS = 0.25
MAX_OPEN = 128  # further captures wait
OLD_SECONDS = 10  # captures that have been idle for longer are read one at a time
OVERTAKE_SECONDS = 3
SAVE_SECONDS = 2
TIDY_SECONDS = 3600
STUCK_SECONDS = 120


def _has_gained(source: Source, before: Source) -> bool:
    """Whether more of a capture is there now. A folder that is being deleted has less."""
    if source.folder != before.folder:
        return before.folder == before.prof
    return source.shared or not before.shared


def _backlog(capture: Capture) -> str | None:
    return "old" if capture.idle_seconds > OLD_SECONDS else "new" if capture.had_ended else None


class Service:
    def __init__(self, config: Config, state: StateFile) -> None:
        self.registry = Registry(config, state)
        self._outputs = Outputs(config, lambda: sum(capture.spooled_bytes for capture in self._active))
        self._outputs.clear_scratch()
        self._saved_at, self._tidied_at = time.monotonic(), -inf
        self.captures: dict[Path, Capture] = {}
        self.stopping = threading.Event()
        self._is_starting = True
        self._finder = Finder(config)
        self._active: dict[Capture, Iterator[None] | None] = {}  # with the turn that each is in
        self._waiting: dict[Capture, None] = {}
        self._with_prof: set[Path] = set()
        self._inodes = Inodes()
        self._beat = time.monotonic()
        self._housekeeping_due = 0.0
        self._most_held = 0

    @property
    def is_healthy(self) -> bool:
        return time.monotonic() - self._beat < STUCK_SECONDS

    @property
    def is_ready(self) -> bool:
        return not self._is_starting and not self.stopping.is_set()

    def reconfigure(self, config: Config) -> None:
        """Call it between rounds. Captures that are open go on as they began, and closed ones stay closed."""
        earlier, self.registry.config = self.registry.config, config
        self._outputs.config = config
        for series in self.registry.series.values():
            series.activity.least_patience = config.quiet_seconds
        if any(getattr(config, key) != getattr(earlier, key) for key in ("watches", "rescan_seconds", "workers")):
            self._finder.close()
            self._finder = Finder(config)
            roots = [Path(watch.path).resolve() for watch in config.watches]
            for capture in list(self.captures.values()):
                if not (
                    any(map(capture.source.folder.is_relative_to, roots)) and is_wanted(capture.source, config.workers)
                ):
                    self._let_go(capture)

    def run(self, each_round: Callable[[], None] = lambda: None) -> None:
        try:
            while not self.stopping.is_set():
                each_round()
                if not self._work():
                    time.sleep(min([IDLE_SECONDS, *(max(0, each.due - time.monotonic()) for each in self._active)]))
        finally:
            self._finder.close()
            for capture in list(self._active):
                self._interrupt(capture)
                capture.close(State.WAITING)
            self.registry.close()

    def _work(self) -> bool:
        """One round. Returns whether more work is ready."""
        self._beat = time.monotonic()
        for source in self._finder.hinted():
            if capture := self._found(source):
                capture.due = 0
        for source in self._finder.scan(TURN_SECONDS):
            self._found(source)
        self._is_starting &= not self._finder.has_scanned
        if self._beat >= self._housekeeping_due:
            self._keep_house()
        self._admit()
        # Metrics come first: all captures that write their final files share one turn.
        writing = [capture for capture in self._active if capture.state == State.FINALIZING]
        for capture in chain(self._in_window_order(), writing[:1]):
            self._give_turn(capture)
        return self._finder.is_scanning or any(self._active.values()) or (bool(self._waiting) and not self._active)

    def _in_window_order(self) -> Iterator[Capture]:
        """The captures that are being read. A window that has long been silent holds up none after it."""
        still_open: set[Named] = set()
        for capture in sorted(self._active, key=lambda capture: capture.order):
            if capture.state != State.FINALIZING:
                capture.follows_open_window = capture.named in still_open
                yield capture
                is_due = capture.idle_seconds < OVERTAKE_SECONDS or self._active.get(capture) is not None
                if capture.named.pid and capture.state in (State.WAITING, State.OPEN) and is_due:
                    still_open.add(capture.named)

    def _found(self, source: Source) -> Capture | None:
        capture = self.captures.get(source.key)
        if capture is None and not is_wanted(source, self.registry.config.workers):
            return None
        if capture is None and source.prof is None and not source.file and source.folder in self._with_prof:
            return None  # what is left of a capture whose PROF folder has been deleted
        if capture is None and (source.file or (capture := self.captures.pop(source.folder, None)) is None):
            capture = self._new_capture(source)
            if capture.state == State.WAITING:
                self._waiting[capture] = None
        elif capture.source != source and _has_gained(source, capture.source):
            self._interrupt(capture)
            capture.move_to(source)
            if source.file:
                self._inodes.earlier(capture)  # zipping gave it another inode
            self._waiting[capture] = None
        self.captures[source.key] = capture
        if source.prof:
            self._with_prof.add(source.folder)
        return capture

    def _new_capture(self, source: Source) -> Capture:
        key, saved = stored(source, self.registry)
        capture = Capture(source, self.registry, self._outputs, not self._finder.has_scanned, saved)
        earlier = self._inodes.earlier(capture) or self.captures.get(key)
        # Together, so that no kill leaves the ledger at both paths or at neither.
        with self.registry.lock:
            if earlier:
                self._let_go(earlier)
                capture.take_over(earlier)
            for old in {key, earlier.source.key if earlier else key} - {source.key}:
                self.registry.capture_changed(old, lambda: SavedCapture(Ledger()))
            if saved or earlier:
                capture.note_change()
        return capture

    def _let_go(self, capture: Capture) -> None:
        self._interrupt(capture)
        self._waiting.pop(capture, None)
        if capture.state not in (State.FINISHED, State.INCOMPLETE):
            capture.close(State.WAITING)
        self.captures.pop(capture.source.key, None)
        self._with_prof.discard(capture.source.folder)
        self.registry.capture_changed(capture.source.key, None)

    def _interrupt(self, capture: Capture) -> None:
        if isinstance(turn := self._active.pop(capture, None), Generator):
            turn.close()

    def _admit(self) -> None:
        """Captures that are being written come first. Those that had ended when they were found take turns."""
        busy = Counter(_backlog(each) for each, turn in self._active.items() if turn)
        admitted = Counter(_backlog(each) for each in self._active if each.had_ended)
        for capture in list(self._waiting):
            backlog = _backlog(capture)
            is_crowded = capture.had_ended and admitted[backlog] >= MAX_OPEN // 4
            has_place = backlog is None or not (busy[backlog] or is_crowded)
            if has_place and len(self._active) < MAX_OPEN:
                busy[backlog], admitted[backlog] = True, admitted[backlog] + capture.had_ended
                self._active[capture] = self._waiting.pop(capture)

    def _give_turn(self, capture: Capture) -> None:
        began = time.monotonic()
        if self._active[capture] is None and capture.due > began:
            return
        turn = self._active[capture] = self._active[capture] or capture.turn()
        for _ in turn:
            if time.monotonic() - began > TURN_SECONDS:
                return
        self._active[capture] = None
        if capture.state not in (State.OPEN, State.WAITING):
            del self._active[capture]

    def _keep_house(self) -> None:
        now = time.monotonic()
        self._housekeeping_due = now + HOUSEKEEPING_SECONDS
        self._outputs.keep_house()
        for capture in list(self.captures.values()):
            if capture.is_gone:
                self._let_go(capture)
            elif capture.due <= now and capture not in self._active and capture not in self._waiting:
                capture.check()
                if capture.state == State.WAITING:
                    self._waiting[capture] = None
        self.registry.keep_house()
        self._keep_state(now)
        held = len(self.captures) + len(self.registry.series)
        self._most_held = max(self._most_held, held)
        if held < self._most_held / 2:
            self._most_held = held
            # The few objects that outlive a crowd keep the memory of all of it.
            self._inodes.forget_the_old()
            self.captures = dict(self.captures)
            return_freed_memory()
        states = Counter(capture.state for capture in self.captures.values())
        behind = [
            now - capture.caught_up_at
            for capture in (*self._active, *self._waiting)
            if not capture.counting.is_old and capture.state != State.FINALIZING
        ]
        self.registry.figures.captures = {state.value: states[state] for state in State}
        self.registry.figures.lag_seconds = max(behind, default=0)

    def _keep_state(self, now: float) -> None:
        if now - self._saved_at > SAVE_SECONDS:
            self._saved_at = now
            self.registry.save()
        if self._finder.has_scanned and now - self._tidied_at > TIDY_SECONDS:
            self._tidied_at = now
            with self.registry.lock, suppress(sqlite3.Error):
                for key in self.registry.state.present():
                    if key not in self.captures:
                        self.registry.capture_changed(key, None)
                self.registry.state.forget_the_long_gone()
