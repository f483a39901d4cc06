"""The latest steps of one device, with their links, in bounded memory."""

from collections import deque

from ..results import Finished, link_bytes

MAX_BYTES = 10 << 20  # of links, host ranges and their names


class Window:
    """Older steps lose their links before they leave."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._bare: deque[Finished] = deque()
        self._linked: deque[Finished] = deque()
        self._links = 0

    def add(self, finished: Finished) -> None:
        self._linked.append(finished)
        self._links += link_bytes(finished)
        self.keep_links_of(self._size)

    def keep_links_of(self, most: int) -> None:
        while (self._links > MAX_BYTES and len(self._linked) > 1) or len(self._linked) > most:
            oldest = self._linked.popleft()
            self._links -= link_bytes(oldest)
            self._bare.append(oldest._replace(links=None))
        while len(self._bare) + len(self._linked) > self._size:
            self._bare.popleft()

    def steps(self) -> list[Finished]:
        return [*self._bare, *self._linked]
