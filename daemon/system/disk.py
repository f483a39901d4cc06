"""The disk may be the training job's too, so we stop before it is full."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from ..discovery.own_output import SCRATCH_PREFIX

MB = 10**6
SPOOL_MEMORY_BYTES = 256 << 10  # for each file: a short window never touches the disk
SPOOL_SHARE = 0.25  # of the floor: metrics go on after final files have begun to wait


class NoRoom(OSError):
    pass


def is_lack_of_room(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def require_room(folder: Path, floor: int) -> None:
    status = os.statvfs(next(each for each in (folder, *folder.parents) if each.exists()))
    if status.f_blocks and status.f_bavail * status.f_frsize < floor:
        raise NoRoom(errno.ENOSPC, f"less than {floor / MB:.0f} MB is free", str(folder))


def bytes_under(folder: Path) -> int:
    return sum(os.lstat(Path(parent, name)).st_size for parent, _, names in os.walk(folder) for name in names)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read. It takes its name if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, scratch = tempfile.mkstemp(prefix=SCRATCH_PREFIX, dir=path.parent)
    try:
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        os.fsync(descriptor)
        os.replace(scratch, path)
    finally:
        os.close(descriptor)
        Path(scratch).unlink(missing_ok=True)


class SpoolFiles(ExitStack):
    """Nameless files, so that not even a kill leaves any behind."""

    def __init__(self, folder: Path | None, min_free_mb: float) -> None:
        super().__init__()
        self.folder = folder or Path(tempfile.gettempdir())
        self._floor = round(min_free_mb * MB * SPOOL_SHARE)
        self._files: list[IO[bytes]] = []

    def new(self) -> IO[bytes]:
        file = tempfile.SpooledTemporaryFile(SPOOL_MEMORY_BYTES, dir=str(self.folder))  # noqa: SIM115
        self._files.append(self.enter_context(file))
        return file

    def _on_disk(self) -> list[IO[bytes]]:
        # One that is still in memory has no name, and asking for its descriptor would move it to the disk.
        return [file for file in self._files if not file.closed and file.name is not None]

    @property
    def bytes_on_disk(self) -> int:
        return sum(os.fstat(file.fileno()).st_size for file in self._on_disk())

    def require_room(self) -> None:
        if self._on_disk():
            require_room(self.folder, self._floor)
