"""The scratch files of one open capture."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from .disk import require_space

SPOOL_MEMORY_BYTES = 256 << 10  # for each file: a short window never touches the disk
SPOOL_SHARE = 0.25  # of the floor: metrics go on after final files have begun to wait


class SpoolFiles(ExitStack):
    """Nameless files, so that not even a kill leaves any behind."""

    def __init__(self, folder: Path | None, min_free_mb: float | None) -> None:
        super().__init__()
        self.folder = folder or Path(tempfile.gettempdir())
        self._floor = (256 if min_free_mb is None else min_free_mb) * SPOOL_SHARE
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
            require_space(self.folder, self._floor)
