"""Keeps a second daemon out of a state folder. The kernel releases the lock however the process ends."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from ..errors import StateError
from ..system.disk import is_out_of_space

LOCK = "lock"


class StateLock:
    """Raises StateError if another daemon has the folder. A full disk does not keep the daemon from starting."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / LOCK
        self._descriptor: int | None = None
        try:
            self._acquire()
        except OSError as error:
            if not is_out_of_space(error):
                raise

    def keep(self) -> None:
        """Make the folder and the lock again, if they were deleted or there was no space for them."""
        with suppress(OSError):
            if self._descriptor is None or not self._path.exists():
                self._acquire()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _acquire(self) -> None:
        self.close()
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o644)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = os.read(descriptor, 20).decode("ascii", "ignore").strip() or "unknown"
            os.close(descriptor)
            cause = f"another stepwatch (pid {pid}) is using this state folder: stop it, or name another with --state"
            raise StateError(cause, self._path.parent) from None
        self._descriptor = descriptor
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"{os.getpid()}\n".encode())
