"""Waiting without a clock: the caller says when it last had read every file to its end."""

from collections import deque

# CANN's and the frameworks' writers drain their queues each millisecond, so files that belong together arrive
# within this time of each other even on a busy host.
SIBLING_SECONDS = 0.3
# For something that is known to be due, such as a slice whose successor is there.
DUE_SECONDS = 5.0


class Delayed:
    """A growing number as it stood some seconds ago."""

    def __init__(self, seconds: float, initial: int = 0) -> None:
        self.value = initial
        self._seconds = seconds
        self._history: deque[tuple[float, int]] = deque()

    def observe(self, now: float, value: int) -> None:
        if value > (self._history[-1][1] if self._history else self.value):
            self._history.append((now, value))
        while self._history and self._history[0][0] + self._seconds <= now:
            self.value = self._history.popleft()[1]
