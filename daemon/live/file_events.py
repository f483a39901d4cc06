"""File events, which only say where to look sooner.

Each watched folder takes a kilobyte of the kernel's memory, and counts toward a limit that all of a user's programs
share. So folders are watched one by one, and not whole trees.
"""

import errno
import logging
import os
import select
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inotify_simple import INotify, flags  # type: ignore[import-untyped]

log = logging.getLogger(__name__)

_NAMES = flags.CREATE | flags.MOVED_TO | flags.MOVED_FROM | flags.ONLYDIR | flags.DONT_FOLLOW


class News(NamedTuple):
    new_folders: list[Path]
    changed_folders: set[Path]
    is_whole: bool  # the kernel has dropped no event


class Hints:
    def __init__(self) -> None:
        self.has_failed = False
        self._folders: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        self._poll = select.poll()
        try:
            self._inotify = INotify()
            self._poll.register(self._inotify, select.POLLIN)
        except OSError as error:
            self._inotify = None
            self._fail("the watched folders", error)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def watch(self, folder: Path, appends: bool | None = None) -> None:
        """May be called again and again. CANN appends thousands of times a second, so open captures leave those out."""
        if not self._inotify:
            return
        try:
            watch = self._inotify.add_watch(folder, _NAMES | {None: flags.MASK_ADD, True: flags.MODIFY}.get(appends, 0))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                self._fail(folder, error)
            return
        if self._watches.get(name := str(folder)) != watch:
            self.forget(name)
            self._drop(watch)
            self._folders[watch], self._watches[name] = name, watch

    def forget(self, folder: str) -> None:
        if (watch := self._watches.get(folder)) is not None:
            self._drop(watch)
            with suppress(OSError):
                self._inotify.rm_watch(watch)

    def wait(self, seconds: float) -> bool:
        """Returns as soon as there is news."""
        return bool(self._poll.poll(seconds * 1000))

    def take(self) -> News:
        new, changed, is_whole = [], set(), True
        for watch, mask, _, name in self._inotify.read(timeout=0) if self.wait(0) else ():
            is_whole &= not mask & flags.Q_OVERFLOW
            if (folder := self._folders.get(watch)) is None:
                continue
            if mask & flags.IGNORED:
                self._drop(watch)
            elif not mask & flags.ISDIR:
                changed.add(folder)
            elif mask & flags.MOVED_FROM:
                # Watches go with a folder, wherever it is taken.
                moved = os.path.join(folder, name, "")
                for each in [each for each in self._watches if f"{each}/".startswith(moved)]:
                    self.forget(each)
            else:
                new.append(Path(folder, name))
        return News(new, set(map(Path, changed)), is_whole)

    def _drop(self, watch: int) -> None:
        if (folder := self._folders.pop(watch, None)) is not None:
            del self._watches[folder]

    def _fail(self, place: object, error: OSError) -> None:
        if not self.has_failed:
            cause = "fs.inotify.max_user_watches is reached" if error.errno == errno.ENOSPC else error.strerror
            log.warning("%s: no file events (%s), so new captures are found by the periodic scan", place, cause)
        self.has_failed = True
