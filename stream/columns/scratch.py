"""The scratch files that the engine is handed, so that it opens none itself."""

import errno
from collections.abc import Callable
from typing import IO, TypeAlias

# Each call gives a new, empty, seekable file, which is only appended to or emptied. Whoever made it closes it.
Spool: TypeAlias = Callable[[], IO[bytes]]

MEMORY_BYTES = 4 << 20
Ticket: TypeAlias = memoryview | range  # the bytes, or their place in the file. Either can be sliced.


class Discarded(OSError):
    """A scratch file was asked for old bytes, which it had to discard for lack of disk space.

    Work that only the final files need may be skipped then, since those are written from a later reading.
    """

    def __init__(self, *_: object) -> None:
        super().__init__(errno.ENOSPC, "there is no disk space for its scratch files")


def never_discarded(file: IO[bytes]) -> IO[bytes]:
    """Marks a scratch file whose oldest bytes may be needed at any time."""
    if hasattr(file, "is_discardable"):
        file.is_discardable = False
    return file


class ByteQueue:
    """Holds bytes that are taken out once. Most are taken soon, so only a backlog goes to the spool."""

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
