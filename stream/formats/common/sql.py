"""The vendor's SQLite files, whose tables and columns differ from release to release."""

import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

import numpy as np

from ...columns.joins import map_distinct
from ...columns.rows import NEVER, NO_TIME, Array
from ...store.problems import Damage
from ..file_format import Database, Target

BATCH_ROWS = 16_384
CACHED_TEXTS = 65_536
MAX_VALUE_BYTES = 4 << 20


class Tables:
    def __init__(self, target: Target, database: Database) -> None:
        self._target, self._connection = target, database.connection
        self.file = database.name
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        # A view could be a query that never ends.
        plain = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql NOT LIKE 'CREATE VIRTUAL%'"
        self.names = {str(name).upper() for (name,) in self._connection.execute(plain)}
        self.text = lru_cache(CACHED_TEXTS)(self._text)

    def columns(self, table: str) -> set[str]:
        found = self._connection.execute("SELECT name FROM pragma_table_info(?)", (table,))
        return {name for (name,) in found} if table in self.names else set()

    def column(self, table: str, *names: str) -> str:
        """The first of these that the table has, or else NULL."""
        return next((f"{table}.{name}" for name in names if name in self.columns(table)), "NULL")

    def integers(self, source: str, missing: int = -1, /, **expressions: str) -> Iterator[Array]:
        """Batches of `SELECT expressions FROM source`. There are none if the first table is not there."""
        selected = (f"COALESCE(CAST({expression} AS INTEGER), {missing})" for expression in expressions.values())
        return self.select(source, np.dtype([(name, "<i8") for name in expressions]), *selected)

    def select(self, source: str, dtype: np.dtype[np.void], *expressions: str) -> Iterator[Array]:
        if source.split()[0] not in self.names:
            return
        cursor = self._connection.execute(f"SELECT {', '.join(expressions)} FROM {source}")
        while rows := cursor.fetchmany(BATCH_ROWS):
            self._target.add_records(len(rows))
            if all(dtype[name] == np.int64 for name in dtype.names or ()):
                # This is quicker than converting row by row.
                yield np.fromiter(chain.from_iterable(rows), np.int64, len(rows) * len(expressions)).view(dtype)
            else:
                yield np.array(rows, dtype)

    def ranges(self, source: str, /, **expressions: str) -> Iterator[Array]:
        """As `integers`, for rows with a `start` and an `end`. A missing end is reported, and becomes NO_TIME."""
        for rows in self.integers(source, **expressions):
            for column in ("start", "end"):
                rows[column] = rows[column].clip(-NEVER // 2, NEVER // 2)
            if (never_ends := (rows["end"] <= 0) & (rows["start"] > 0)).any():
                start = rows["start"][never_ends][0]
                cause = f"the row of {source.split()[0]} with startNs {start} has no endNs"
                self._target.report(self.file, 0, cause, Damage.BAD_TIME, int(never_ends.sum()))
                rows["end"][never_ends] = NO_TIME
            yield rows

    def metadata(self, name: str) -> str:
        if not {"name", "value"} <= self.columns("META_DATA"):
            return ""
        row = self._connection.execute("SELECT value FROM META_DATA WHERE name = ?", (name,)).fetchone()
        return str(row[0]) if row else ""

    def enumeration(self, table: str) -> dict[int, str]:
        rows = self._connection.execute(f"SELECT id, name FROM {table}") if table in self.names else ()
        return {number: str(name) for number, name in rows}

    def interned(self, identities: Array) -> Array:
        """From ids in STRING_IDS to ids in the store's strings."""
        return map_distinct(lambda each: self._target.store.strings.intern(self.text(each)), np.uint32, identities)

    def _text(self, identity: int) -> str:
        if identity < 0 or "STRING_IDS" not in self.names:
            return ""
        row = self._connection.execute("SELECT value FROM STRING_IDS WHERE id = ?", (identity,)).fetchone()
        return "" if row is None or row[0] is None else str(row[0])
