"""Keeps looking for captures in the watched folders: all over now and then, and at once where events point."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config import Config
from ..discovery.own_output import is_own_output
from ..discovery.paths import listing
from ..discovery.skipped import Skipped, SkipReason
from ..discovery.sources import Source, captures_at, is_part_of, walk
from .file_events import Hints
from .shelf import Shelf

log = logging.getLogger(__name__)

SCAN_SHARE = 0.02  # of the time, however large the tree
SAFEGUARD_SHARE = 0.001  # of one core, while file events have missed nothing
FREE_SCAN_SECONDS = 0.003  # a tree that takes no longer is searched as often as the config says
DEEPEST_INPUT = 3  # PROF_*/host/data
NEW_FOLDERS_A_TURN = 100


class Finder:
    """The scan passes over the folders on the `shelves`, and lists those that it no longer finds as `missing`."""

    def __init__(self, config: Config, shelves: Sequence[Shelf[Any]]) -> None:
        self.has_scanned = False
        self.missing: list[Path] = []
        self._paths = [Path(watch.path) for watch in config.watches]
        self._roots: list[Path] = []
        self._seconds = config.rescan_seconds
        self._shelves = shelves
        self._hints = Hints()
        self._new_folders: list[Path] = []  # a stack
        self._scan: Iterator[Source | None] | None = None
        self._unvisited: set[str] = set()  # of the shelves' parents
        self._spent = self._spent_cpu = self._due = 0.0
        self._events_missed_one = self._events_were_dropped = False
        self._warned: set[Path] = set()

    @property
    def is_scanning(self) -> bool:
        return self._scan is not None or bool(self._new_folders)

    @property
    def share(self) -> float:
        """Of one core, for each kind of looking that only makes up for file events."""
        return SCAN_SHARE if self._events_missed_one or self._hints.has_failed else SAFEGUARD_SHARE

    def close(self) -> None:
        self._hints.close()

    def wait(self, seconds: float) -> bool:
        """Returns as soon as there is a file event."""
        return self._hints.wait(seconds)

    def note_new_in_scan(self) -> None:
        """The scan has found a capture. If no event is about to say so too, none will come, as on NFS."""
        is_expected = not self.has_scanned or self._events_were_dropped or self._new_folders or self._hints.wait(0)
        self._events_missed_one |= not is_expected

    def follow(self, source: Source, appends: bool) -> None:
        """Watches the folders that hold its files. One that is not a window's own may hold the job's log too."""
        if source.is_window:
            self._hints.watch(source.folder, appends)
        folders = [] if source.file else [source.folder]
        for folder in folders:
            with suppress(OSError):
                for each in (folder / name for name in listing(folder)[0]):
                    if is_part_of(each, source):
                        self._hints.watch(each, appends and not source.shared)
                        folders.append(each)

    def unfollow(self, source: Source, is_followed: bool = True) -> None:
        """Of one that was never followed, the scan has watched only the folder itself."""
        self._hints.forget(str(source.folder))
        for folder, _, _ in os.walk(source.folder) if is_followed else ():
            self._hints.forget(folder)

    def hinted(self, known: Callable[[Path], Source | None]) -> Iterator[Source]:
        """`known` gives the capture that has this PROF folder, which then need not be examined again."""
        news = self._hints.take()
        if not news.is_whole:
            self._scan, self._due, self._events_were_dropped = None, 0, True
        self._new_folders += reversed(news.new_folders)
        near: set[Path] = set()
        sources: dict[Source, None] = {}
        for folder in news.changed_folders | self._enter_new_folders():
            around = folder, *folder.parents[:DEEPEST_INPUT]
            if source := next(filter(None, map(known, around[:DEEPEST_INPUT])), None):
                sources[source] = None
            else:
                near.update(around)
        yield from sources
        found: dict[Path, list[Source]] = {}
        for folder in sorted(filter(self._is_watched, near)):
            if not any(is_part_of(folder, source) for parent in folder.parents for source in found.get(parent, ())):
                found[folder] = captures_at(folder)
                yield from found[folder]

    def scan(self, seconds: float) -> Iterator[Source]:
        """Goes on with the periodic scan for that long. What the caller does with a capture counts too."""
        began = time.monotonic()
        if self._scan is None:
            if began < self._due:
                return
            self._scan, self._spent, self._spent_cpu = self._walk_all(), 0, 0
        began_cpu = time.thread_time()
        for source in self._scan:
            if source:
                yield source
            elif time.monotonic() - began > seconds:
                break
        else:
            self._scan = None
        self._spent += time.monotonic() - began
        self._spent_cpu += time.thread_time() - began_cpu
        if self._scan is None:
            # The first takes in every capture, so it says little of what the next will cost.
            pause = max(self._spent / SCAN_SHARE, (self._spent_cpu - FREE_SCAN_SECONDS) / self.share)
            self._due = time.monotonic() + max(self._seconds, pause * self.has_scanned)
            self.has_scanned, self._events_were_dropped = True, False

    def _enter_new_folders(self) -> set[Path]:
        """What was put into a folder before its watch began has raised no event."""
        entered: set[Path] = set()
        while self._new_folders and len(entered) < NEW_FOLDERS_A_TURN:
            self._hints.watch(folder := self._new_folders.pop())
            with suppress(OSError):
                folders, files = listing(folder)
                if is_own_output(folder, files):
                    self._hints.forget(str(folder))
                else:
                    entered.add(folder)
                    self._new_folders += (folder / name for name in reversed(folders))
        return entered

    def _is_watched(self, folder: Path) -> bool:
        return any(folder.is_relative_to(root) for root in self._roots)

    def _walk_all(self) -> Iterator[Source | None]:
        # A root may be a link that appears or changes later.
        self._roots = list(dict.fromkeys(Path(os.path.realpath(path)) for path in self._paths))
        self._unvisited = {parent for shelf in self._shelves for parent in shelf.parents()}
        for root in self._roots:
            if not root.is_dir() and root not in self._warned:
                self._warned.add(root)
                log.warning("%s is not a folder yet; it is watched from when it appears", root)
            if not any(root.parent.is_relative_to(other) for other in self._roots if other != root):
                yield from walk(root, self._on_skip, self._hints.watch, self._worth_searching)
        for parent in self._unvisited:
            self.missing += (Path(parent, name) for shelf in self._shelves for name in shelf.under(parent))

    def _worth_searching(self, folder: Path, names: list[str]) -> list[str]:
        self._unvisited.discard(str(folder))
        for shelved in filter(None, (shelf.under(str(folder)) for shelf in self._shelves)):
            self.missing += (folder / name for name in shelved.keys() - names)
            names = [name for name in names if name not in shelved]
        return names

    def _on_skip(self, skipped: Skipped) -> None:
        if skipped.reason is not SkipReason.NO_DATA and skipped.path not in self._warned:
            self._warned.add(skipped.path)
            log.warning("%s", skipped)
