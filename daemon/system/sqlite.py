"""The daemon's own SQLite files. Neither damage, nor a full disk, nor their deletion stops the daemon."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

import msgspec

from ..errors import ConfigError, StateError
from .disk import is_out_of_space, replacing
from .safe_text import describe

log = logging.getLogger(__name__)

_WRITE_ERRORS = "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN"


class Format(NamedTuple):
    version: int
    schema: str
    loss: str  # what follows if the file is damaged


class Database:
    """`execute` is for reading, and `with database as connection` is a transaction that writes.

    Reading always works. Writing raises sqlite3.Error if it would not reach the file, and then changes nothing.
    `check` is called once the file is open, and may raise to say that it is damaged. A damaged file is moved aside.
    Any thread may use the object, but only one at a time.
    """

    def __init__(
        self, path: Path, format: Format, check: Callable[[sqlite3.Connection], None] = lambda _: None
    ) -> None:
        self._path, self._format, self._check = path, format, check
        self._file: os.stat_result | None = None  # None while the database is only in memory
        try:
            self._connection = self._open()
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            aside = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d%H%M%S')}")
            for end in ("", "-wal"):
                with suppress(FileNotFoundError):
                    os.rename(f"{path}{end}", f"{aside}{end}")
            log.error("%s is damaged (%s). It is now %s, and %s", path, error, aside, format.loss)
            self._connection = self._open()

    def close(self) -> None:
        self._connection.close()

    def execute(self, query: str, values: Sequence[object] = ()) -> sqlite3.Cursor:
        return self._connection.execute(query, values)

    def __enter__(self) -> sqlite3.Connection:
        self.keep_on_disk()
        return self._connection.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._connection.__exit__(kind, error, traceback)

    def keep_on_disk(self) -> None:
        """Writes the file if it could not be made at the start, or has been deleted. Raises sqlite3.Error."""
        try:
            if self._file and self._path.exists():
                if os.path.samestat(self._file, self._path.stat()):
                    return
                raise StateError("another program has replaced it", self._path)
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            spare = self._path.with_name(f"{self._path.name}.new")
            with replacing(self._path, scratch_name=spare.name), closing(sqlite3.connect(spare)) as copy:
                copy.execute("PRAGMA journal_mode = OFF")
                self._connection.backup(copy)
                Path(f"{self._path}-wal").unlink(missing_ok=True)  # it belongs to the old file
            connection = _connect(self._path)
            self._file = self._path.stat()
        except OSError as error:
            raise sqlite3.OperationalError(describe(error)) from None
        # SQLite sees that the old file is gone, and so leaves the new one's log alone.
        self._connection.close()
        self._connection = connection
        log.info("%s has been written anew", self._path)

    def _open(self) -> sqlite3.Connection:
        try:
            connection = self._prepared(_connect(self._path))
            self._file = self._path.stat()
            return connection
        except (OSError, sqlite3.OperationalError) as error:
            is_full = is_out_of_space(error) or getattr(error, "sqlite_errorname", "").startswith(_WRITE_ERRORS)
            # A folder is also missing if there was no space to make it.
            if not (is_full or isinstance(error, FileNotFoundError)):
                raise
            log.warning("%s cannot be written for now: %s", self._path, describe(error))
        return self._prepared(self._copy_to_memory())

    def _copy_to_memory(self) -> sqlite3.Connection:
        connection = sqlite3.connect(":memory:", check_same_thread=False)
        if not _size(self._path):
            return connection
        try:
            if _size(Path(f"{self._path}-wal")):
                file = _connect(self._path)
            else:
                # This makes no file beside it, but would skip the commits in a log.
                file = sqlite3.connect(f"{self._path.as_uri()}?immutable=1", uri=True)
            with closing(file):
                file.backup(connection)
        except sqlite3.OperationalError as error:
            raise StateError(f"the state cannot be opened: {error}", self._path) from None
        return connection

    def _prepared(self, connection: sqlite3.Connection) -> sqlite3.Connection:
        format = self._format
        try:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > format.version:
                cause = f"is from a later stepwatch (state version {version}): use that, or move it away"
                raise ConfigError(f"{self._path} {cause}")
            if not version:
                connection.executescript(f"BEGIN; {format.schema} PRAGMA user_version = {format.version}; COMMIT;")
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(verdict)
            self._check(connection)
        except BaseException:
            connection.close()
            raise
        return connection


def _connect(path: Path) -> sqlite3.Connection:
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    connection = sqlite3.connect(path, check_same_thread=False)
    try:
        # With no other reader, the log needs no shared memory, which NFS lacks. A commit does not wait for the disk.
        connection.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA cache_size = -256"
        )
    except BaseException:
        connection.close()
        raise
    return connection


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
