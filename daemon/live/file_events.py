"""File events, which only say where to look sooner. The periodic scan finds whatever they miss.

Each watched folder takes a kilobyte of the kernel's memory, and counts toward a limit that all of a user's programs
share. So folders are watched one by one, and not as whole trees. watchdog's Observer would start a thread for each,
so this module uses the layer below it.
"""

import errno
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from math import ceil
from pathlib import Path
from typing import NamedTuple

from watchdog.observers.inotify_c import CallbackId, InotifyConstants, InotifyEvent, InotifyFD, Mask, WatchDescriptor

log = logging.getLogger(__name__)

MOST_READS = 16  # in one `take`, so that a flood of events cannot hold up the loop
_NAME_EVENTS = (
    InotifyConstants.IN_CREATE
    | InotifyConstants.IN_MOVE
    | InotifyConstants.IN_ONLYDIR
    | InotifyConstants.IN_DONT_FOLLOW
)
_MASKS = {
    None: Mask(_NAME_EVENTS | InotifyConstants.IN_MASK_ADD),
    True: Mask(_NAME_EVENTS | InotifyConstants.IN_MODIFY),
    False: Mask(_NAME_EVENTS),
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


class _NoCallback:
    """watchdog keeps a watch for as long as it has a callback, but `Hints.take` reads the events itself."""

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    on_event = on_watch_deleted = on_queue_overflow = on_events_lost = _ignore


_NO_CALLBACK = _NoCallback()


class Hints:
    def __init__(self) -> None:
        self.has_failed = False
        self._folders: dict[WatchDescriptor, str] = {}
        self._watches: dict[str, tuple[WatchDescriptor, CallbackId]] = {}
        self._ids = count()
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
        name, callback = str(folder), CallbackId(next(self._ids))
        try:
            watch = self._inotify.add_callback(os.fsencode(name), _MASKS[appends], _NO_CALLBACK, callback)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                self._fail(folder, error)
            return
        # The name may have stood for another folder until now, and the folder may have had another name.
        self.forget(name)
        if watch in self._folders:
            self.forget(self._folders[watch])
        self._folders[watch], self._watches[name] = name, (watch, callback)
        if watch < 0:  # watchdog raises nothing for a folder that we may not read
            self.forget(name)

    def forget(self, folder: str) -> None:
        if self._inotify and (entry := self._watches.pop(folder, None)):
            del self._folders[entry[0]]
            with suppress(OSError):
                self._inotify.remove_callbacks([entry])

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
