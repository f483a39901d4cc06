"""Batches of rows that wait for their Parquet file. One leaves only when its rows are there, so a kill loses none."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..system.sqlite import Database, Format
from .partitions import Partition

_FORMAT = Format(
    1,
    """
    CREATE TABLE batches (id INTEGER PRIMARY KEY, partition BLOB NOT NULL, rows INTEGER NOT NULL, data BLOB NOT NULL);
    CREATE INDEX by_partition ON batches (partition, id, rows);
    """,
    "the history lacks the rows that waited in it: `stepwatch history` adds them from the captures",
)
KEPT_BYTES = 128 << 20  # an empty queue's file shrinks if it is larger


class Batch(NamedTuple):
    partition: Partition
    rows: int
    data: bytes


class Queue:
    """Any thread may use it. It raises sqlite3.Error when the disk is full."""

    def __init__(self, path: Path) -> None:
        self._db, self._lock = Database(path, _FORMAT), threading.Lock()
        self.bytes: int = self._db.execute("SELECT coalesce(sum(length(data)), 0) FROM batches").fetchone()[0]
        self._most_bytes = path.stat().st_size if path.exists() else 0

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def put(self, batches: Iterable[Batch]) -> None:
        rows = [(msgspec.json.encode(partition), count, data) for partition, count, data in batches]
        with self._lock:
            with self._db as db:
                db.executemany("INSERT INTO batches VALUES (NULL, ?, ?, ?)", rows)
            self.bytes += sum(len(data) for _, _, data in rows)
            self._most_bytes = max(self._most_bytes, self.bytes)

    def partitions(self) -> dict[Partition, int]:
        """How many rows wait for each partition."""
        with self._lock:
            found = self._db.execute("SELECT partition, sum(rows) FROM batches GROUP BY partition").fetchall()
        return {msgspec.json.decode(key, type=Partition): rows for key, rows in found}

    def first(self, partition: Partition, rows: int) -> dict[int, Batch]:
        """The oldest batches by their ids: as few as have that many rows."""
        found: dict[int, Batch] = {}
        key, last = msgspec.json.encode(partition), -1
        query = "SELECT id, rows, data FROM batches WHERE partition = ? AND id > ? ORDER BY id LIMIT 1"
        while rows > 0:
            with self._lock:
                if not (batch := self._db.execute(query, (key, last)).fetchone()):
                    break
            last, count, data = batch
            found[last], rows = Batch(partition, count, data), rows - count
        return found

    def remove(self, batches: dict[int, Batch]) -> None:
        with self._lock:
            with self._db as db:
                db.executemany("DELETE FROM batches WHERE id = ?", zip(batches))
            self.bytes -= sum(len(batch.data) for batch in batches.values())
            if not self.bytes and self._most_bytes > KEPT_BYTES:
                self._db.execute("VACUUM")
                self._most_bytes = 0
