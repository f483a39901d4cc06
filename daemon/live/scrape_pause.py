"""Lets a scrape have the GIL to itself.

A thread gives the GIL up at each system call, and os.listdir at each entry. The process collector lists hundreds of
open files, so beside a busy loop a scrape would spend most of its time waiting to get the GIL back.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PAUSE_SECONDS = 0.04  # at most, and then the loop works for as long, so that a flood of scrapes cannot stop it


class RightOfWay:
    def __init__(self) -> None:
        self._is_clear = threading.Event()
        self._is_clear.set()
        self._pause_due = 0.0

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Of scrapes that overlap, the first to end gives it back."""
        self._is_clear.clear()
        try:
            yield
        finally:
            self._is_clear.set()

    def give(self) -> None:
        """For the loop, between batches, while it holds no lock."""
        if not self._is_clear.is_set() and (began := time.monotonic()) >= self._pause_due:
            self._is_clear.wait(PAUSE_SECONDS)
            self._pause_due = 2 * time.monotonic() - began
