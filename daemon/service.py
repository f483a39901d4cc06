"""The daemon's loop. One thread does all the work, in short turns, so that no capture holds up the others."""

import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator
from itertools import chain
from pathlib import Path

from .capture import Capture, State
from .config import Config
from .discovery import Source
from .finder import Finder
from .memory import return_freed_memory
from .naming import Named
from .registry import Registry

TURN_SECONDS = 0.03
IDLE_SECONDS = 0.05
HOUSEKEEPING_SECONDS = 0.25
MAX_OPEN = 128  # further captures wait
OLD_SECONDS = 10  # captures that have been idle for longer are read one at a time
OVERTAKE_SECONDS = 3
STUCK_SECONDS = 120
MOVES_REMEMBERED = 256  # the latest captures


def _has_gained(source: Source, before: Source) -> bool:
    """Whether more of a capture is there now. A folder that is being deleted has less."""
    if source.folder != before.folder:
        return before.folder == before.prof
    return source.shared or not before.shared


class Service:
    def __init__(self, config: Config) -> None:
        self.registry = Registry(config)
        self.captures: dict[Path, Capture] = {}
        self.stopping = threading.Event()
        self._config = config
        self._finder = Finder(config)
        self._active: dict[Capture, Iterator[None] | None] = {}  # with the turn that each is in
        self._waiting: dict[Capture, None] = {}
        self._with_prof: set[Path] = set()
        self._by_inode: dict[tuple[int, int, str, str], Capture] = {}
        self._beat = time.monotonic()
        self._housekeeping_due = 0.0
        self._most_held = 0

    @property
    def is_healthy(self) -> bool:
        return time.monotonic() - self._beat < STUCK_SECONDS

    @property
    def is_ready(self) -> bool:
        return self._finder.has_scanned and not self.stopping.is_set()

    def run(self) -> None:
        try:
            while not self.stopping.is_set():
                if not self._work():
                    time.sleep(min([IDLE_SECONDS, *(max(0, each.due - time.monotonic()) for each in self._active)]))
        finally:
            self._finder.close()
            for capture in list(self._active):
                self._interrupt(capture)
                capture.close(State.WAITING)

    def _work(self) -> bool:
        """One round. Returns whether more work is ready."""
        self._beat = time.monotonic()
        for source in self._finder.hinted():
            if capture := self._found(source):
                capture.due = 0
        for source in self._finder.scan(TURN_SECONDS):
            self._found(source)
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
        if capture is None and source.prof is None and not source.file and source.folder in self._with_prof:
            return None  # what is left of a capture whose PROF folder has been deleted
        if capture is None and (source.file or (capture := self.captures.pop(source.folder, None)) is None):
            capture = Capture(source, self._config, self.registry, is_old=not self._finder.has_scanned)
            self._inherit(capture)
            self._waiting[capture] = None
        elif capture.source != source and _has_gained(source, capture.source):
            self._interrupt(capture)
            capture.move_to(source)
            if source.file:
                self._inherit(capture)  # zipping gave it another inode
            self._waiting[capture] = None
        self.captures[source.key] = capture
        if source.prof:
            self._with_prof.add(source.folder)
        return capture

    def _inherit(self, capture: Capture) -> None:
        """A capture that has been moved within its run must not be counted again."""
        source = capture.source
        try:
            status = (source.folder / (source.file or "")).stat()
        except OSError:
            return
        part = "" if source.file else str(source.key.relative_to(source.folder))
        place = status.st_dev, status.st_ino, capture.named.run, part
        earlier, self._by_inode[place] = self._by_inode.pop(place, None), capture
        if len(self._by_inode) > MOVES_REMEMBERED:
            del self._by_inode[next(iter(self._by_inode))]
        # A new folder can get a deleted one's inode, but not its files' times.
        if earlier and earlier is not capture and 0 < capture.oldest_ns <= earlier.modified_ns:
            self._interrupt(earlier)
            earlier.close(State.FINISHED)
            self._waiting.pop(earlier, None)
            self.captures.pop(earlier.source.key, None)
            capture.counting = earlier.counting

    def _interrupt(self, capture: Capture) -> None:
        if isinstance(turn := self._active.pop(capture, None), Generator):
            turn.close()

    def _admit(self) -> None:
        has_old = any(turn and each.idle_seconds > OLD_SECONDS for each, turn in self._active.items())
        for capture in list(self._waiting):
            is_old = capture.idle_seconds > OLD_SECONDS
            if len(self._active) < MAX_OPEN and not (is_old and has_old):
                has_old |= is_old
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
        for key, capture in list(self.captures.items()):
            if capture.is_gone:
                del self.captures[key]
                self._with_prof.discard(capture.source.folder)
            elif capture.due <= now and capture not in self._active and capture not in self._waiting:
                capture.check()
                if capture.state == State.WAITING:
                    self._waiting[capture] = None
        self.registry.keep_house()
        held = len(self.captures) + len(self.registry.series)
        self._most_held = max(self._most_held, held)
        if held < self._most_held / 2:
            self._most_held = held
            # The few objects that outlive a crowd keep the memory of all of it.
            self._by_inode = {place: each for place, each in self._by_inode.items() if each.is_recent}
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
