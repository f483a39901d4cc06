"""The daemon's loop. One thread does all the work, in short turns, so that no capture holds up the others."""

import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import islice
from math import inf
from pathlib import Path

from ..config import Config
from ..discovery.names import CaptureName
from ..discovery.sources import Source, captures_at, walk
from ..discovery.worker_filter import is_wanted
from ..system.malloc import return_freed_memory
from .closed import ClosedCaptures
from .counted_steps import Ledger
from .identity import Inodes, stored
from .lifecycle import Capture, State, settings_of
from .retention import Outputs
from .scanner import Finder
from .scrape_pause import RightOfWay
from .series_registry import Registry
from .shelf import Shelf
from .state_db import SavedCapture, StateFile

TURN_SECONDS = 0.03
WRITING_SECONDS = 0.5  # the longest that live captures keep final files from a turn
IDLE_SECONDS = 0.05
HOUSEKEEPING_SECONDS = 0.25
DORMANT_SECONDS = 1
MAX_OPEN = 128  # further captures wait
OLD_SECONDS = 10  # captures that have been idle for longer are read one at a time
MAX_WAITING = 200  # further old ones are known by name alone until their turn
BACKLOG_A_ROUND = 8
OVERTAKE_SECONDS = 3
SAVE_SECONDS = 2
GLANCE_SECONDS = 0.005
TRIM_SECONDS = 4  # of no work, before freed memory is given back
TIDY_SECONDS = 3600
STUCK_SECONDS = 120


def _has_gained(source: Source, before: Source) -> bool:
    """Whether more of a capture is there now. A folder that is being deleted has less."""
    if source.folder != before.folder:
        return before.folder == before.prof
    return source.shared or not before.shared


def _lane(capture: Capture) -> str | None:
    return "old" if capture.idle_seconds > OLD_SECONDS else "new" if capture.had_ended else None


class Service:
    def __init__(self, config: Config, state: StateFile) -> None:
        self.registry = Registry(config, state)
        self._outputs = Outputs(
            lambda: self.registry.config, lambda: sum(capture.spooled_bytes for capture in self._active)
        )
        self._outputs.clear_scratch()
        self._saved_at, self._tidied_at = time.monotonic(), -inf
        self.captures: dict[Path, Capture] = {}  # all but the oldest of a crowd: see closed.py and MAX_WAITING
        self.stopping = threading.Event()
        self.right_of_way = RightOfWay()
        self._is_starting = True
        self._closed = ClosedCaptures()
        self._backlog: Shelf[bool] = Shelf()  # whether each was there when the daemon started
        self._finder = Finder(config, (self._closed.shelf, self._backlog))
        self._active: dict[Capture, Iterator[None] | None] = {}  # with the turn that each is in
        self._waiting: dict[Capture, None] = {}
        self._with_prof: set[Path] = set()
        self._inodes = Inodes()
        self._beat = time.monotonic()
        self._housekeeping_due = self._written_at = 0.0
        self._most_held = 0
        self._trim_due = inf

    @property
    def is_healthy(self) -> bool:
        return time.monotonic() - self._beat < STUCK_SECONDS

    @property
    def is_ready(self) -> bool:
        return not self._is_starting and not self.stopping.is_set()

    def reconfigure(self, config: Config) -> None:
        """Call it between rounds. Captures that are open go on as they began, and closed ones stay closed."""
        earlier = self.registry.config
        self.registry.reconfigure(config)
        if any(getattr(config, key) != getattr(earlier, key) for key in ("watches", "rescan_seconds", "workers")):
            self._search_anew(config)

    def _search_anew(self, config: Config) -> None:
        self._finder.close()
        self._finder = Finder(config, (self._closed.shelf, self._backlog))
        roots = [Path(watch.path).resolve() for watch in config.watches]

        def is_ours(source: Source) -> bool:
            return any(map(source.folder.is_relative_to, roots)) and is_wanted(source, config.workers)

        for capture in list(self.captures.values()):
            if not is_ours(capture.source):
                self._let_go(capture)
            elif capture not in self._waiting:
                self._finder.follow(capture.source, appends=capture not in self._active)
        for folder, resting in self._closed.shelf.items():
            if not is_ours(source := resting.source(folder)):
                self._closed.shelf.pop(folder)
                self.registry.capture_changed(source.key, None)
        for folder, _ in self._backlog.items():
            if not any(map(folder.is_relative_to, roots)):
                self._backlog.pop(folder)

    def run(self, each_round: Callable[[], None] = lambda: None) -> None:
        try:
            while not self.stopping.is_set():
                each_round()
                if not self._work():
                    self._sleep()
        finally:
            self._finder.close()
            for capture in list(self._active):
                self._interrupt(capture)
                capture.close(State.WAITING)
            self.registry.close()

    def _sleep(self) -> None:
        if not self._active:
            # Merely waking up four times a second would take half of an idle daemon's CPU time.
            is_dormant = self._closed.all_rest and not self._waiting and self._trim_due == inf
            seconds = DORMANT_SECONDS if is_dormant else max(0, self._housekeeping_due - time.monotonic())
            if not self._finder.wait(seconds):
                return
        # After an event too, since more follow it.
        time.sleep(min([IDLE_SECONDS, *(max(0, each.due - time.monotonic()) for each in self._active)]))

    def _work(self) -> bool:
        """One round. Returns whether more work is ready."""
        self._beat = time.monotonic()
        for source in self._finder.hinted(self._with_this_prof):
            if capture := self._found(source):
                self._look_at(capture)
        for source in self._finder.scan(TURN_SECONDS):
            is_new = source.key not in self.captures and not self._closed.shelf.get(source.folder)
            if is_new and self._is_starting and self._is_as_it_was(source):
                continue
            if self._found(source) and is_new:
                self._finder.note_new_in_scan()
        if self._is_starting and self._finder.has_scanned:
            self._is_starting, self._housekeeping_due = False, 0
            # Baselines follow time, and folders such as rank0_start10 are found before rank0_start9.
            self._waiting = dict.fromkeys(sorted(self._waiting, key=lambda capture: capture.order))
            self._finder.missing += self._closed.latest_shelved()
        if self._beat >= self._housekeeping_due or self._closed.is_behind:
            self._keep_house()
        self._admit()
        # Metrics come first: all captures that write their final files share one turn, after the live ones.
        writing = [capture for capture in self._active if capture.state == State.FINALIZING]
        for capture in self._in_window_order():
            self._give_turn(capture)
        is_behind = any(
            turn and each.state == State.OPEN and _lane(each) is None for each, turn in self._active.items()
        )
        if writing and (not is_behind or time.monotonic() > self._written_at + WRITING_SECONDS):
            self._give_turn(writing[0])
            self._written_at = time.monotonic()
        is_looking = self._finder.is_scanning or self._closed.is_behind
        return is_looking or any(self._active.values()) or (bool(self._waiting or self._backlog) and not self._active)

    def _in_window_order(self) -> Iterator[Capture]:
        """The captures that are being read. A window that has long been silent holds up none after it."""
        still_open: set[CaptureName] = set()
        for capture in sorted(self._active, key=lambda capture: capture.order):
            if capture.state != State.FINALIZING:
                capture.follows_open_window = capture.named in still_open
                yield capture
                is_due = capture.idle_seconds < OVERTAKE_SECONDS or self._active.get(capture) is not None
                if capture.named.pid and capture.state in (State.WAITING, State.OPEN) and is_due:
                    still_open.add(capture.named)

    def _is_as_it_was(self, source: Source) -> bool:
        """Shelves a capture that the last daemon had finished with."""
        config = self.registry.config
        with self.registry.lock:
            saved = self.registry.state.capture(source.key)
        if not (saved and saved.closed and is_wanted(source, config.workers)):
            return False
        if is_shelved := self._closed.shelve_unread(source, saved.closed, settings_of(config)):
            self.registry.capture_changed(source.key, lambda: saved)  # the state may have it as gone
            self._finder.unfollow(source, is_followed=False)
        return is_shelved

    def _with_this_prof(self, folder: Path) -> Source | None:
        capture = self.captures.get(folder)
        return capture.source if capture and capture.source.prof == folder else None

    def _look_at(self, capture: Capture) -> None:
        if self._closed.is_kept(capture):
            self._closed.add(capture)
        capture.due = 0

    def _found(self, source: Source, may_wait_by_name: bool = True) -> Capture | None:
        for folder in {source.folder, source.key}:
            self._take_from_shelf(folder)
        capture = self.captures.get(source.key)
        if capture is None and not is_wanted(source, self.registry.config.workers):
            return None
        if capture is None and source.prof is None and not source.file and source.folder in self._with_prof:
            return None  # what is left of a capture whose PROF folder has been deleted
        if capture is None and (source.file or (capture := self.captures.pop(source.folder, None)) is None):
            is_old = self._backlog.pop(source.folder) or not self._finder.has_scanned
            capture = self._new_capture(source, is_old)
            if may_wait_by_name and self._is_one_too_many(capture):
                self._backlog.put(source.folder, is_old)
                self._finder.unfollow(source)
                return None
            self._line_up(capture)
        elif capture.source != source and _has_gained(source, capture.source):
            self._interrupt(capture)
            self._closed.discard(capture)
            capture.move_to(source)
            if source.file:
                self._inodes.earlier(capture)  # zipping gave it another inode
            self._line_up(capture)
        self._hold(capture, source)
        return capture

    def _hold(self, capture: Capture, source: Source) -> None:
        self.captures[source.key] = capture
        if source.prof:
            self._with_prof.add(source.folder)

    def _line_up(self, capture: Capture) -> None:
        """Of one that is not being read."""
        self._trim_due = time.monotonic() + TRIM_SECONDS
        if capture.state == State.WAITING:
            self._waiting[capture] = None
        else:
            self._closed.add(capture)
            self._finder.follow(capture.source, appends=True)

    def _is_one_too_many(self, capture: Capture) -> bool:
        is_crowded = len(self._waiting) >= MAX_WAITING or bool(self._backlog)
        can_wait = capture.state == State.WAITING and capture.had_ended and _lane(capture) == "old"
        return is_crowded and can_wait and capture.source.is_window and not self.registry.figures.state_is_unsaved

    def _take_from_shelf(self, folder: Path) -> None:
        """Brings a resting capture back into memory, if it is not there."""
        if (resting := self._closed.shelf.get(folder)) and (source := resting.source(folder)).key not in self.captures:
            self._closed.shelf.pop(folder)
            with self.registry.lock:
                saved = self.registry.state.capture(source.key)
            if saved and saved.closed and source.exists():
                self._hold(capture := Capture(source, self.registry, self._outputs, False, saved, True), source)
                self._line_up(capture)
            else:
                self.registry.capture_changed(source.key, None)

    def _look_into(self, folder: Path) -> None:
        """One of the shelves has it, and it has changed, may be gone, or is wanted in memory."""
        if not folder.is_dir():
            self._backlog.pop(folder)
        self._take_from_shelf(folder)
        if (resting := self._closed.shelf.get(folder)) and (capture := self.captures.get(resting.source(folder).key)):
            self._look_at(capture)
        for source in filter(None, walk(folder, lambda *_: None)):
            self._found(source)

    def _new_capture(self, source: Source, is_old: bool) -> Capture:
        key, saved = stored(source, self.registry)
        capture = Capture(source, self.registry, self._outputs, is_old, saved)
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
        self._closed.discard(capture)
        if capture.state not in (State.FINISHED, State.INCOMPLETE):
            capture.close(State.WAITING)
        self._release(capture.source)
        self.registry.capture_changed(capture.source.key, None)

    def _release(self, source: Source) -> None:
        self.captures.pop(source.key, None)
        self._with_prof.discard(source.folder)

    def _interrupt(self, capture: Capture) -> None:
        if isinstance(turn := self._active.pop(capture, None), Generator):
            turn.close()

    def _admit(self) -> None:
        """Captures that are being written come first. Those that had ended when they were found take turns."""
        if len(self._waiting) < MAX_WAITING // 2:
            for folder, _ in list(islice(self._backlog.items(), BACKLOG_A_ROUND)):
                for source in captures_at(folder):
                    self._found(source, may_wait_by_name=False)
                self._backlog.pop(folder)
        if not self._waiting:
            return
        busy = Counter(_lane(each) for each, turn in self._active.items() if turn)
        admitted = Counter(_lane(each) for each in self._active if each.had_ended)
        for capture in list(self._waiting):
            lane = _lane(capture)
            is_crowded = capture.had_ended and admitted[lane] >= MAX_OPEN // 4
            has_place = lane is None or not (busy[lane] or is_crowded or self._is_starting)
            if has_place and len(self._active) < MAX_OPEN:
                busy[lane], admitted[lane] = True, admitted[lane] + capture.had_ended
                self._active[capture] = self._waiting.pop(capture)
                self._finder.follow(capture.source, appends=False)

    def _give_turn(self, capture: Capture) -> None:
        began = time.monotonic()
        if self._active[capture] is None and capture.due > began:
            return
        turn = self._active[capture] = self._active[capture] or capture.turn()
        for _ in turn:
            self.right_of_way.give()
            if time.monotonic() - began > TURN_SECONDS:
                return
        self._active[capture] = None
        if capture.state not in (State.OPEN, State.WAITING):
            del self._active[capture]
            self._line_up(capture)

    def _keep_house(self) -> None:
        now = time.monotonic()
        self._housekeeping_due = now + HOUSEKEEPING_SECONDS
        self._outputs.keep_house()
        self._tend_the_closed()
        self.registry.keep_house()
        self._keep_state(now)
        held = len(self.captures) + len(self.registry.series)
        self._most_held = max(self._most_held, held)
        if held < self._most_held / 2 or (now > self._trim_due and not (self._active or self._waiting)):
            self._most_held, self._trim_due = held, inf
            # The few objects that outlive a crowd keep the memory of all of it.
            self._inodes.forget_the_old()
            self.captures = dict(self.captures)
            return_freed_memory()
        states = self._closed.states() + Counter(capture.state for capture in (*self._active, *self._waiting))
        states[State.WAITING] += len(self._backlog)
        behind = [
            now - capture.caught_up_at
            for capture in (*self._active, *self._waiting)
            if not capture.counting.is_old and capture.state != State.FINALIZING
        ]
        self.registry.figures.captures = {state.value: states[state] for state in State}
        self.registry.figures.lag_seconds = max(behind, default=0)

    def _tend_the_closed(self) -> None:
        missing, share, until = self._finder.missing, self._finder.share, time.monotonic() + TURN_SECONDS
        missing += self._closed.shelf.changed(GLANCE_SECONDS, share)
        while missing and time.monotonic() < until:
            self._look_into(missing.pop())
        for capture in self._closed.check(TURN_SECONDS, share):
            if capture.is_gone:
                self._let_go(capture)
            else:
                self._line_up(capture)
        self._closed.is_behind |= bool(missing)
        if surplus := self._closed.surplus(self._has_saved):
            self._trim_due = time.monotonic() + TRIM_SECONDS
        for capture in surplus:
            self._release(capture.source)
            self._finder.unfollow(capture.source)

    def _has_saved(self) -> bool:
        self.registry.save()
        return not self.registry.figures.state_is_unsaved

    def _keep_state(self, now: float) -> None:
        if now - self._saved_at > SAVE_SECONDS:
            self._saved_at = now
            self.registry.save()
        if self._finder.has_scanned and now - self._tidied_at > TIDY_SECONDS:
            self._tidied_at, self._trim_due = now, now + TRIM_SECONDS
            with self.registry.lock, suppress(sqlite3.Error):
                for key in self.registry.state.present():
                    resting = self._closed.shelf.get(key) or self._closed.shelf.get(key.parent)
                    waits = any(self._backlog.get(folder) is not None for folder in (key, key.parent))
                    if not (key in self.captures or resting or waits):
                        self.registry.capture_changed(key, None)
                self.registry.state.forget_the_long_gone()
