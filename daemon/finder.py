"""Keeps looking for captures in the watched folders: all over now and then, and at once where events point."""

import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from .config import Config
from .discovery import Source, captures_at, is_part_of, walk
from .hints import Hints

log = logging.getLogger(__name__)

SCAN_SHARE = 0.02  # of one core, however large the tree
DEEPEST_INPUT = 3  # PROF_*/host/data


class Finder:
    def __init__(self, config: Config) -> None:
        self.has_scanned = False
        self._paths = [Path(watch.path) for watch in config.watches]
        self._roots: list[Path] = []
        self._seconds = config.rescan_seconds
        self._hints = Hints()
        self._scan: Iterator[Source | None] | None = None
        self._spent = self._due = 0.0
        self._warned: set[Path] = set()

    @property
    def is_scanning(self) -> bool:
        return self._scan is not None

    def close(self) -> None:
        self._hints.close()

    def hinted(self) -> Iterator[Source]:
        folders = self._hints.take()
        near = {
            each for folder in folders for each in (folder, *folder.parents[:DEEPEST_INPUT]) if self._is_watched(each)
        }
        found: dict[Path, list[Source]] = {}
        for folder in sorted(near):
            if not any(is_part_of(folder, source) for parent in folder.parents for source in found.get(parent, ())):
                found[folder] = captures_at(folder)
                yield from found[folder]

    def scan(self, seconds: float) -> Iterator[Source]:
        """Goes on with the periodic scan for that long."""
        began = time.monotonic()
        if self._scan is None:
            if began < self._due:
                return
            self._scan, self._spent = self._walk_all(), 0
        for source in self._scan:
            if source:
                yield source
            elif time.monotonic() - began > seconds:
                self._spent += time.monotonic() - began
                return
        self._scan, self.has_scanned = None, True
        self._due = time.monotonic() + max(self._seconds, (self._spent + time.monotonic() - began) / SCAN_SHARE)

    def _is_watched(self, folder: Path) -> bool:
        return any(folder.is_relative_to(root) for root in self._roots)

    def _walk_all(self) -> Iterator[Source | None]:
        # A root may be a link that appears or changes later.
        self._roots = list(dict.fromkeys(Path(os.path.realpath(path)) for path in self._paths))
        for root in self._roots:
            if not root.is_dir() and root not in self._warned:
                self._warned.add(root)
                log.warning("%s is not a folder yet; it is watched from when it appears", root)
            self._hints.watch(root)
            if not any(root.parent.is_relative_to(other) for other in self._roots if other != root):
                yield from walk(root, self._on_error)

    def _on_error(self, folder: Path, error: OSError) -> None:
        if folder not in self._warned:
            self._warned.add(folder)
            log.warning("%s cannot be searched: %s", folder, error.strerror)
