"""What outlasts the process: one SQLite file, in which series and captures change together or not at all."""

import fcntl
import logging
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ..exporters.labels import Labels
from ..exporters.saved_series import SavedSeries
from .config import ConfigError
from .ledger import Ledger

log = logging.getLogger(__name__)

STATE_VERSION = 1
FILE, LOCK = "state.db", "lock"
GONE_SECONDS = 30 * 86_400  # a capture that is out of sight may be on a file system that is not mounted
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE series (labels BLOB PRIMARY KEY, saved BLOB NOT NULL);
    CREATE TABLE captures (key BLOB PRIMARY KEY, name TEXT NOT NULL, gone_at REAL, saved BLOB NOT NULL);
    CREATE INDEX by_name ON captures (name);
    CREATE INDEX by_gone ON captures (gone_at);
    PRAGMA user_version = {STATE_VERSION};
    COMMIT;
"""


class Owned(msgspec.Struct):
    """A series, and the process that had it."""

    series: SavedSeries
    wanted: Labels  # before any suffix
    pid: int | None
    touched_at: float


class Closed(msgspec.Struct):
    """How a capture ended, and what it held then."""

    state: str
    bytes: int
    changed_ns: int
    raw_parts: list[str]
    settings: str
    steps: int
    notes: list[str]
    problems: list[str]
    output: str | None


class SavedCapture(msgspec.Struct):
    ledger: Ledger
    name: str = ""  # by which it is found once it has moved
    closed: Closed | None = None


class StateFile:
    """Any thread may use it, but only one at a time."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        try:
            self._db = self._open()
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
                raise OSError(0, f"the state cannot be opened: {error}", str(self._path)) from None
            aside = self._path.with_name(f"{FILE}.damaged-{time.strftime('%Y%m%d%H%M%S')}")
            for end in ("", "-wal"):
                if (part := Path(f"{self._path}{end}")).exists():
                    part.rename(f"{aside}{end}")
            log.error(
                "%s is damaged (%s). It is now %s, and every capture will be read again", self._path, error, aside
            )
            self._db = self._open()

    def close(self) -> None:
        self._db.close()

    def series(self) -> list[Owned]:
        return _series_in(self._db)

    def capture(self, key: Path) -> SavedCapture | None:
        row = self._db.execute("SELECT saved FROM captures WHERE key = ?", (os.fsencode(key),)).fetchone()
        return msgspec.json.decode(row[0], type=SavedCapture) if row else None

    def namesakes(self, name: str) -> list[Path]:
        return [
            Path(os.fsdecode(key)) for (key,) in self._db.execute("SELECT key FROM captures WHERE name = ?", (name,))
        ]

    def present(self) -> list[Path]:
        return [Path(os.fsdecode(key)) for (key,) in self._db.execute("SELECT key FROM captures WHERE gone_at IS NULL")]

    def save(self, series: Mapping[Labels, Owned | None], captures: Mapping[Path, SavedCapture | None]) -> None:
        """None forgets a series, and notes that a capture is gone."""
        encode, now = msgspec.json.encode, time.time()
        with self._db as db:
            for labels, owned in series.items():
                db.execute("DELETE FROM series WHERE labels = ?", (encode(labels),))
                db.executemany("INSERT INTO series VALUES (?, ?)", [(encode(labels), encode(owned))] if owned else [])
            for key, saved in captures.items():
                if saved:
                    row = os.fsencode(key), saved.name, encode(saved)
                    db.execute("REPLACE INTO captures VALUES (?, ?, NULL, ?)", row)
                else:
                    db.execute("UPDATE captures SET gone_at = ? WHERE key = ?", (now, os.fsencode(key)))

    def forget_the_long_gone(self) -> None:
        with self._db as db:
            db.execute("DELETE FROM captures WHERE gone_at < ?", (time.time() - GONE_SECONDS,))

    def _open(self) -> sqlite3.Connection:
        os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
        db = sqlite3.connect(self._path, check_same_thread=False)
        try:
            # With no other reader, the log needs no shared memory, which NFS lacks. A commit waits for no disk.
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA cache_size = -256")
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > STATE_VERSION:
                raise ConfigError(
                    f"{self._path} is from a later stepwatch (state version {version}): use that, or move it away"
                )
            if not version:
                db.executescript(_SCHEMA)
            if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
            _series_in(db)
            for (saved,) in db.execute("SELECT CAST(saved AS BLOB) FROM captures"):
                msgspec.json.decode(saved, type=SavedCapture)
        except BaseException:
            db.close()
            raise
        return db


def _series_in(db: sqlite3.Connection) -> list[Owned]:
    return [msgspec.json.decode(saved, type=Owned) for (saved,) in db.execute("SELECT CAST(saved AS BLOB) FROM series")]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The kernel lets go of the lock however the process ends."""
    with open(folder / LOCK, "a+", encoding="ascii", errors="ignore") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            cause = f"another stepwatch (pid {file.read(20).strip() or 'unknown'}) is using this state folder"
            raise OSError(0, f"{cause}: stop it, or name another with --state", str(folder)) from None
        file.truncate(0)
        print(os.getpid(), file=file, flush=True)
        yield
