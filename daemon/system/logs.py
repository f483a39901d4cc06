"""The daemon's log: one line for each message, at a limited rate, and with priorities under systemd's journal."""

import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from .safe_text import printable

WINDOW_SECONDS = 30
WINDOW_LINES = 1000  # of each level, so that a backlog's many info lines cannot hide an error
MAX_LINE_CHARACTERS = 8000
_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6, logging.DEBUG: 7}


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        if len(line) > MAX_LINE_CHARACTERS:
            line = line[:MAX_LINE_CHARACTERS] + "..."
        return printable(line)


class _Journal(_OneLine):
    """The journal adds the time itself, and reads a priority from the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, 6)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).split("\n"))


class LimitedLog(logging.StreamHandler[TextIO]):
    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(stream)
        self.setFormatter(_Journal() if _is_journal(stream) else _OneLine("%(asctime)s %(levelname)s %(message)s"))
        self._clock, self._began = clock, clock()
        self._lines: Counter[int] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        self.keep_house()
        self._lines[record.levelno] += 1
        if self._lines[record.levelno] <= WINDOW_LINES:
            super().emit(record)

    def keep_house(self) -> None:
        """Call it now and then, so that dropped lines are reported even if no other line follows."""
        if self._clock() - self._began >= WINDOW_SECONDS:
            self.end_window()

    def end_window(self) -> None:
        self.acquire()
        try:
            dropped = sum(max(0, count - WINDOW_LINES) for count in self._lines.values())
            self._lines.clear()
            self._began = self._clock()
            if dropped:
                text = f"{dropped} log lines were dropped: the limit is {WINDOW_LINES} of a level in {WINDOW_SECONDS} s"
                super().emit(logging.LogRecord(__name__, logging.WARNING, "", 0, text, None, None))
        finally:
            self.release()


def _is_journal(stream: TextIO) -> bool:
    """Programs whose output goes elsewhere inherit JOURNAL_STREAM too, so compare its device and inode."""
    if not (stated := os.environ.get("JOURNAL_STREAM")):
        return False
    status = os.fstat(stream.fileno())
    return stated == f"{status.st_dev}:{status.st_ino}"


@contextmanager
def logging_to_stderr() -> Iterator[LimitedLog]:
    handler = LimitedLog(sys.stderr)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    try:
        yield handler
    finally:
        handler.end_window()
