"""Opens the files that their readers take whole."""

import os
import sqlite3
from contextlib import ExitStack, suppress
from pathlib import Path

from ...stream.formats.importing.importer import Access
from ..discovery.paths import open_plain
from ..discovery.sources import Source
from .spread import spread


def access(source: Source, stack: ExitStack, jobs: int | None) -> Access:
    """With any `jobs` but 1, large traces are decoded in worker processes, which end with `stack`."""
    return Access(
        open=lambda name: open(open_plain(source.folder / name), "rb"),
        connect=lambda name: _connect(source.folder / name),
        exists=lambda name: os.path.lexists(source.folder / name),
        alone=bool(source.file),
        spread=None if jobs == 1 else lambda name, work: spread(stack, source.folder / name, work, jobs),
    )


def _connect(path: Path) -> sqlite3.Connection:
    with open(open_plain(path), "rb") as checked:
        before = _times_open(checked.fileno())
        # `immutable` takes no lock and makes no file beside it, so the writer never waits for us.
        connection = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)
        # SQLite opens by name, and a link may have taken the file's place since.
        if _times_open(checked.fileno()) <= before:
            connection.close()
            raise PermissionError(0, "it was replaced while it was being opened", str(path))
    connection.text_factory = lambda text: text.decode(errors="replace")
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection


def _times_open(descriptor: int) -> int:
    own, count = os.fstat(descriptor), 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            count += os.path.samestat(own, os.fstat(int(name)))
    return count
