"""The disk may be the training job's too, so we stop before it is full."""

import errno
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

RESERVED_BYTES = 256 << 20
SPOOL_MEMORY_BYTES = 256 << 10  # for each file: a short window never touches the disk


def require_room(folder: Path) -> None:
    status = os.statvfs(folder)
    if status.f_blocks and status.f_bavail * status.f_frsize < RESERVED_BYTES:
        raise OSError(errno.ENOSPC, f"less than {RESERVED_BYTES >> 20} MiB is free", str(folder))


class SpoolFiles(ExitStack):
    """Nameless files, so that not even a kill leaves any behind."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self.folder = folder or Path(tempfile.gettempdir())

    def new(self) -> IO[bytes]:
        return self.enter_context(tempfile.SpooledTemporaryFile(SPOOL_MEMORY_BYTES, dir=str(self.folder)))
