"""File events, which only say where to look sooner. Appends are left out: CANN makes thousands a second."""

import logging
import os
import threading
import warnings
from pathlib import Path

from watchdog.events import (
    DirCreatedEvent,
    DirMovedEvent,
    FileCreatedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

log = logging.getLogger(__name__)

MAX_HINTS = 10_000  # the periodic scan finds the rest


class Hints(FileSystemEventHandler):
    def __init__(self) -> None:
        self._folders: set[str | bytes] = set()
        self._observer = Observer()
        self._watches: dict[Path, tuple[int, ObservedWatch | None]] = {}
        self._lock = threading.Lock()
        # It warns when a folder moves within the tree, which the periodic scan makes up for.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="watchdog")
        self._observer.start()

    def close(self) -> None:
        self._observer.stop()

    def watch(self, root: Path) -> None:
        """May be called again and again: a root that is deleted and made anew needs a new watch."""
        try:
            inode = root.stat().st_ino
        except OSError:
            return
        known, watch = self._watches.get(root, (None, None))
        is_dead = any(each.watch == watch and not each.is_alive() for each in self._observer.emitters)
        if known == inode and not is_dead:
            return
        if watch:
            self._observer.unschedule(watch)
        try:
            events = [DirCreatedEvent, DirMovedEvent, FileCreatedEvent, FileMovedEvent]
            watch = self._observer.schedule(self, str(root), recursive=True, event_filter=events)
        except OSError as error:
            watch = None
            log.warning("%s: no file events (%s), so new captures are found by the periodic scan", root, error)
        self._watches[root] = inode, watch

    def on_any_event(self, event: FileSystemEvent) -> None:
        path = event.dest_path or event.src_path
        with self._lock:
            if len(self._folders) < MAX_HINTS:
                self._folders.add(path if event.is_directory else os.path.dirname(path))

    def take(self) -> list[Path]:
        """The folders that are new, or have a new file."""
        with self._lock:
            folders, self._folders = self._folders, set()
        return sorted(Path(os.fsdecode(folder)) for folder in folders)
