"""File events, which only say where to look sooner. The periodic scan finds whatever they miss.

Each watched folder takes a kilobyte of the kernel's memory, and counts toward a limit that all of a user's programs
share. So folders are watched one by one, and not as whole trees. watchdog's Observer would start a thread for each,
so this module uses the layer below it.
"""

import ctypes
import errno
import logging
import os
import time
from collections.abc import Iterator
from math import ceil
from pathlib import Path
from typing import NamedTuple

from watchdog.observers.inotify_c import (
    InotifyConstants,
    InotifyEvent,
    InotifyFD,
    WatchDescriptor,
    inotify_add_watch,
    inotify_rm_watch,
)

log = logging.getLogger(__name__)

MOST_READS = 16  # in one `take`, so that a flood of events cannot hold up the loop
_NAME_EVENTS = (
    InotifyConstants.IN_CREATE
    | InotifyConstants.IN_MOVE
    | InotifyConstants.IN_ONLYDIR
    | InotifyConstants.IN_DONT_FOLLOW
)
_MASKS = {
    None: _NAME_EVENTS | InotifyConstants.IN_MASK_ADD,
    True: _NAME_EVENTS | InotifyConstants.IN_MODIFY,
    False: _NAME_EVENTS,
}


class News(NamedTuple):
    new_folders: list[Path]
    changed_folders: set[Path]
    is_whole: bool  # the kernel has dropped no event


class _Inotify(InotifyFD):
    """watchdog's inotify instance, read by the daemon's loop and not by its own threads.

    Unread events then wait in the kernel, which merges repeats and limits the queue. No handler runs in a thread that
    an error could end. This relies on private members, so pyproject.toml pins the minor version.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_reading = False  # otherwise `close` leaves the descriptors to the thread
        os.set_inheritable(self._inotify_fd, False)

    def wait(self, seconds: float) -> bool:
        return self._check_inotify_fd(ceil(seconds * 1000))

    def add_watch(self, folder: str, mask: int) -> int:
        """Unlike `add_callback`, this keeps no object for each watch, which would take five times the memory."""
        if (watch := inotify_add_watch(self._inotify_fd, os.fsencode(folder), mask)) < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        return watch

    def remove_watch(self, watch: int) -> None:
        inotify_rm_watch(self._inotify_fd, WatchDescriptor(watch))  # it fails only if the watch is gone already


class FileEvents:
    def __init__(self) -> None:
        self.has_failed = False
        self._folders: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        self._inotify: _Inotify | None = None
        try:
            self._inotify = _Inotify()
        except OSError as error:
            self._fail("the watched folders", error)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
            self._inotify = None

    def watch(self, folder: Path, appends: bool | None = None) -> None:
        """Reports new names in the folder, and with `appends` also writes. None keeps an earlier choice.

        It may be called again and again. CANN appends thousands of times a second, so open captures leave those out.
        """
        if not self._inotify:
            return
        name = str(folder)
        try:
            watch = self._inotify.add_watch(name, _MASKS[appends])
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                self._fail(folder, error)
            return
        if self._watches.get(name) != watch:
            # The name may have stood for another folder until now, and the folder may have had another name.
            self.forget(name)
            self._watches.pop(self._folders.get(watch, ""), None)
            self._folders[watch], self._watches[name] = name, watch

    def forget(self, folder: str) -> None:
        if self._inotify and (watch := self._watches.pop(folder, None)) is not None:
            del self._folders[watch]
            self._inotify.remove_watch(watch)

    def wait(self, seconds: float) -> bool:
        """Returns True as soon as there is news, or False after `seconds`."""
        if self._inotify:
            return self._inotify.wait(seconds)
        time.sleep(seconds)
        return False

    def take(self) -> News:
        new: list[Path] = []
        changed: set[str] = set()
        is_whole = True
        for event in self._pending():
            is_whole &= not event.is_queue_overflow
            if (folder := self._folders.get(event.wd)) is None:
                continue
            if event.is_ignored:  # the folder was deleted, or its file system was unmounted
                self.forget(folder)
            elif not event.mask & InotifyConstants.IN_ISDIR:
                changed.add(folder)
            elif event.is_moved_from:
                self._forget_tree(os.path.join(folder, os.fsdecode(event.name)))
            else:
                new.append(Path(folder, os.fsdecode(event.name)))
        return News(new, set(map(Path, changed)), is_whole)

    def _pending(self) -> Iterator[InotifyEvent]:
        for _ in range(MOST_READS):
            if not (self._inotify and self._inotify.wait(0)):
                return
            yield from self._inotify.read_events()

    def _forget_tree(self, top: str) -> None:
        """Watches move with their folders, and would report events under the old names."""
        for folder in [each for each in self._watches if f"{each}/".startswith(f"{top}/")]:
            self.forget(folder)

    def _fail(self, place: object, error: OSError) -> None:
        if not self.has_failed:
            cause = "fs.inotify.max_user_watches is reached" if error.errno == errno.ENOSPC else error.strerror
            log.warning("%s: no file events (%s), so new captures are found by the periodic scan", place, cause)
        self.has_failed = True
