"""The scratch files that the engine is handed, so that it opens none itself."""

from collections.abc import Callable
from typing import IO, TypeAlias

# Each call gives a new, empty, seekable file. Whoever made it closes it.
Spool: TypeAlias = Callable[[], IO[bytes]]

MEMORY_BYTES = 4 << 20
Ticket: TypeAlias = memoryview | range  # the bytes, or their place in the file. Either can be sliced.


class ByteQueue:
    """Holds bytes that are taken out once. Most are soon, so only a backlog goes to the spool."""

    def __init__(self, spool: Spool) -> None:
        self._file = spool()
        self._held = self._spooled = 0

    def put(self, data: bytes | memoryview) -> Ticket:
        if not self._held and self._spooled:
            self._spooled = self._file.truncate(0)
        self._held += len(data)
        if self._held <= MEMORY_BYTES:
            return memoryview(data)
        self._file.seek(self._spooled)
        self._spooled += self._file.write(data)
        return range(self._spooled - len(data), self._spooled)

    def take(self, ticket: Ticket) -> bytes | memoryview:
        self._held -= len(ticket)
        if isinstance(ticket, memoryview):
            return ticket
        self._file.seek(ticket.start)
        return self._file.read(len(ticket))
