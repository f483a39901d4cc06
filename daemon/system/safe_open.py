"""Opens files that we do not trust. The daemon may be able to read every file, while a capture's owner is not."""

import errno
import os
import stat
from pathlib import Path


def open_plain(path: Path) -> int:
    """Opens a regular file for reading, and returns its descriptor. No part of the path may be a symbolic link."""
    # O_PATH does not really open the file, so we can examine a FIFO or a device without side effects.
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        status, place = os.fstat(handle), f"/proc/self/fd/{handle}"
        if not stat.S_ISREG(status.st_mode):
            raise PermissionError(errno.EPERM, "it is not a plain file", str(path))
        if (real := os.readlink(place)) != str(path):
            if not os.path.lexists(path) or real == f"{path} (deleted)":
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
            raise PermissionError(errno.EPERM, "a folder above it is a symbolic link", str(path))
        if status.st_nlink > 1 and status.st_uid != os.lstat(path.parent).st_uid:
            raise PermissionError(errno.EPERM, "it is a hard link to another user's file", str(path))
        return os.open(place, os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def head_of(path: Path, size: int) -> bytes:
    """The first bytes of a regular file."""
    with open(open_plain(path), "rb", buffering=0) as file:
        return file.read(size)
