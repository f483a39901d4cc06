"""The latest steps of one device, with their links, in bounded memory."""

from collections import deque

from .results import Finished, row_count

MAX_ROWS = 250_000  # of links and host ranges: about 10 MB


class Window:
    """Older steps lose their links before they leave."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._bare: deque[Finished] = deque()
        self._linked: deque[Finished] = deque()
        self._links = 0

    def add(self, finished: Finished) -> None:
        self._linked.append(finished)
        self._links += row_count(finished)
        while (self._links > MAX_ROWS and len(self._linked) > 1) or len(self._linked) > self._size:
            oldest = self._linked.popleft()
            self._links -= row_count(oldest)
            self._bare.append(oldest._replace(links=None))
        while len(self._bare) + len(self._linked) > self._size:
            self._bare.popleft()

    def steps(self) -> list[Finished]:
        return [*self._bare, *self._linked]
