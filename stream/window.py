"""The latest steps of one device, with their links, in bounded memory."""

from collections import deque

from .results import Finished

MAX_LINKS = 250_000  # 12 MB


class Window:
    """Older steps lose their links before they leave."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._bare: deque[Finished] = deque()
        self._linked: deque[Finished] = deque()
        self._links = 0

    def add(self, finished: Finished) -> None:
        self._linked.append(finished)
        self._links += _link_count(finished)
        while self._links > MAX_LINKS or len(self._linked) > self._size:
            oldest = self._linked.popleft()
            self._links -= _link_count(oldest)
            self._bare.append(Finished(oldest.step))
        while len(self._bare) + len(self._linked) > self._size:
            self._bare.popleft()

    def steps(self) -> list[Finished]:
        return [*self._bare, *self._linked]


def _link_count(finished: Finished) -> int:
    return len(finished.links.rows) if finished.links else 0
