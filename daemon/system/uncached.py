"""Files that pass through the page cache without staying in it: a gigabyte of trace would push the job's data out."""

import io
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

RELEASE_BYTES = 8 << 20


class _File(io.FileIO):
    _unreleased = 0
    _releasing: threading.Thread | None = None

    def write(self, data: Any, /) -> int:
        written = super().write(data)
        self._unreleased += written
        if self._unreleased > RELEASE_BYTES and not (self._releasing and self._releasing.is_alive()):
            # In a thread, since a slow disk makes it wait.
            self._unreleased, self._releasing = 0, threading.Thread(target=_release, args=[os.dup(self.fileno())])
            self._releasing.start()
        return written


def _release(descriptor: int) -> None:
    """Starts writing out what is new, and drops what has been written."""
    with suppress(OSError):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def create_uncached(path: Path) -> io.BufferedWriter:
    return io.BufferedWriter(_File(path, "w"))
