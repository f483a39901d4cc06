"""Captures that have closed, and how closely each is watched for growth.

One that has just closed is checked often. Once it rests, a window's folder goes on the shelf, where the scan passes
over it and a slow round looks at it. Only the latest of those keep their file events and their place in memory. The
state has the others, as after a restart.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from heapq import nlargest
from itertools import chain
from pathlib import Path

from ...stream.columns.rows import SECOND
from ..discovery.paths import latest_change
from ..discovery.sources import Source
from .lifecycle import RECHECK_SECONDS, Capture, State
from .shelf import Resting, RestingShelf
from .state_db import Closed

KEPT_OF_A_RUN = 100  # as many as the API lists
KEPT = 600  # of all runs. Each takes about 10 kB, and 7 watches


class ClosedCaptures:
    def __init__(self) -> None:
        self.shelf = RestingShelf()
        self.is_behind = False  # more are due than the last turn had time for
        self._checked: dict[Capture, None] = {}
        self._kept: dict[Capture, None] = {}  # on the shelf, and in memory too
        self._has_shelved = False

    def add(self, capture: Capture) -> None:
        self.discard(capture)
        self._checked[capture] = None
        if capture.is_resting and capture.source.is_window:
            capture.due = 0

    def discard(self, capture: Capture) -> bool:
        """Returns whether it was here."""
        if self._kept.pop(capture, False) is None:
            self.shelf.pop(capture.source.folder)
            return True
        return self._checked.pop(capture, False) is None

    @property
    def all_rest(self) -> bool:
        """Whether there are some, and all of them are on the shelf."""
        return bool(self.shelf) and not self._checked

    def is_kept(self, capture: Capture) -> bool:
        return capture in self._kept

    def shelve_unread(self, source: Source, closed: Closed, settings: str) -> bool:
        """After a restart, if nothing in it has changed since it finished. That is quicker than a full check."""
        is_old = time.time() - closed.changed_ns / SECOND > RECHECK_SECONDS
        if not (source.is_window and is_old and closed.state == State.FINISHED and closed.settings == settings):
            return False
        if is_unchanged := 0 < (changed_ns := latest_change(source.folder)) <= closed.changed_ns:
            self.shelf.put(source.folder, Resting.of(source, State.FINISHED, changed_ns))
        return is_unchanged

    def latest_shelved(self) -> list[Path]:
        """About those that should be in memory too."""
        of_parents = (
            nlargest(
                KEPT_OF_A_RUN, ((each.changed_ns, parent, name) for name, each in self.shelf.under(parent).items())
            )
            for parent in self.shelf.parents()
        )
        return [Path(parent, name) for _, parent, name in nlargest(KEPT, chain.from_iterable(of_parents))]

    def states(self) -> Counter[State]:
        return self.shelf.states + Counter(capture.state for capture in self._checked)

    def check(self, seconds: float, share: float) -> Iterator[Capture]:
        """Takes out those that are gone, or wait to be read again."""
        now, self.is_behind = time.monotonic(), False
        for capture in [capture for capture in self._checked if capture.due <= now]:
            if time.monotonic() > now + seconds:
                self.is_behind = True
                return
            source, began = capture.source, time.thread_time()
            # First, so that what the check is too early for still shows later.
            changed_ns = latest_change(source.folder) if capture.is_resting and source.is_window else 0
            capture.check()
            if capture.is_gone or capture.state == State.WAITING:
                del self._checked[capture]
                yield capture
            elif changed_ns and not self.shelf.get(source.folder):
                self._kept[capture], self._has_shelved = self._checked.pop(capture), True
                self.shelf.put(source.folder, Resting.of(source, capture.state, changed_ns))
            elif capture.is_resting:
                capture.due = max(capture.due, now + (time.thread_time() - began) * len(self._checked) / share)

    def surplus(self, save: Callable[[], bool]) -> list[Capture]:
        """Takes out those that need no longer be in memory, if the state has them. They stay on the shelf."""
        if not (self._has_shelved and save()):
            return []
        self._has_shelved = False
        of_run: Counter[str] = Counter()
        kept, self._kept = self._kept, {}
        for capture in sorted(kept, key=lambda capture: capture.idle_seconds):
            if of_run[capture.named.run] < KEPT_OF_A_RUN and len(self._kept) < KEPT:
                of_run[capture.named.run] += 1
                self._kept[capture] = kept.pop(capture)
        return list(kept)
