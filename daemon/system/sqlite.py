"""Opens the daemon's own SQLite files."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..config import ConfigError
from ..errors import StateError

log = logging.getLogger(__name__)


class Format(NamedTuple):
    version: int
    schema: str
    loss: str  # what follows if the file is damaged


def open_database(
    path: Path, format: Format, check: Callable[[sqlite3.Connection], None] = lambda _: None
) -> sqlite3.Connection:
    """A damaged file is moved aside. Any thread may use the connection, but only one at a time."""
    try:
        return _open(path, format, check)
    except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
            raise StateError(f"the state cannot be opened: {error}", str(path)) from None
        aside = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d%H%M%S')}")
        for end in ("", "-wal"):
            if (part := Path(f"{path}{end}")).exists():
                part.rename(f"{aside}{end}")
        log.error("%s is damaged (%s). It is now %s, and %s", path, error, aside, format.loss)
        return _open(path, format, check)


def _open(path: Path, format: Format, check: Callable[[sqlite3.Connection], None]) -> sqlite3.Connection:
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    db = sqlite3.connect(path, check_same_thread=False)
    try:
        # With no other reader, the log needs no shared memory, which NFS lacks. A commit waits for no disk.
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA cache_size = -256")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > format.version:
            raise ConfigError(f"{path} is from a later stepwatch (state version {version}): use that, or move it away")
        if not version:
            db.executescript(f"BEGIN; {format.schema} PRAGMA user_version = {format.version}; COMMIT;")
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        check(db)
    except BaseException:
        db.close()
        raise
    return db
