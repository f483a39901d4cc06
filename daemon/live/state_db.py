"""What outlasts the process: one SQLite file, in which series and captures change together or not at all."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ...exporters.series.labels import Labels
from ..errors import StateError
from ..system.sqlite import Database, Format
from .counted_steps import Ledger
from .series_owners import Owned

STATE_VERSION = 1
FILE, LOCK = "state.db", "lock"
GONE_SECONDS = 30 * 86_400  # a capture that is out of sight may be on a file system that is not mounted
_SCHEMA = """
    CREATE TABLE series (labels BLOB PRIMARY KEY, saved BLOB NOT NULL);
    CREATE TABLE captures (key BLOB PRIMARY KEY, name TEXT NOT NULL, gone_at REAL, saved BLOB NOT NULL);
    CREATE INDEX by_name ON captures (name);
    CREATE INDEX by_gone ON captures (gone_at);
"""
_FORMAT = Format(STATE_VERSION, _SCHEMA, "every capture will be read again")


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
        self._series: list[Owned] = []
        self._db = Database(folder / FILE, _FORMAT, self._load)

    def close(self) -> None:
        self._db.close()

    def take_series(self) -> list[Owned]:
        """As they were when the file was opened. Only the first call gets them."""
        series, self._series = self._series, []
        return series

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
                if owned:
                    db.execute("REPLACE INTO series VALUES (?, ?)", (encode(labels), encode(owned)))
                else:
                    db.execute("DELETE FROM series WHERE labels = ?", (encode(labels),))
            for key, saved in captures.items():
                if saved:
                    row = os.fsencode(key), saved.name, encode(saved)
                    db.execute("REPLACE INTO captures VALUES (?, ?, NULL, ?)", row)
                else:
                    db.execute("UPDATE captures SET gone_at = ? WHERE key = ?", (now, os.fsencode(key)))

    def forget_the_long_gone(self) -> None:
        with self._db as db:
            db.execute("DELETE FROM captures WHERE gone_at < ?", (time.time() - GONE_SECONDS,))

    def _load(self, db: sqlite3.Connection) -> None:
        """Decodes every row, so that damage shows now and not in the middle of counting."""
        for (saved,) in db.execute("SELECT CAST(saved AS BLOB) FROM captures"):
            msgspec.json.decode(saved, type=SavedCapture)
        rows = db.execute("SELECT CAST(saved AS BLOB) FROM series")
        self._series = [msgspec.json.decode(saved, type=Owned) for (saved,) in rows]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The kernel lets go of the lock however the process ends."""
    with open(folder / LOCK, "a+", encoding="ascii", errors="ignore") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            cause = f"another stepwatch (pid {file.read(20).strip() or 'unknown'}) is using this state folder"
            raise StateError(f"{cause}: stop it, or name another with --state", str(folder)) from None
        file.truncate(0)
        print(os.getpid(), file=file, flush=True)
        yield
