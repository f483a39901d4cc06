"""The AI Core counters of one device's kernels. They have no bearing on steps, and are joined to kernels on demand."""

from collections.abc import Mapping

import numpy as np

from ..columns.joins import nearest_start
from ..columns.rows import UNSET, Array
from ..columns.scratch import Spool
from ..columns.table import Table

MAX_COUNTERS = 256
SAME_START_NS = 500  # two exports of one task may have passed through floats


def same_start(known: Array, kernels: Array) -> Array:
    """Each kernel's place among the rows of a table, or -1. Early tables have no column for the stream."""
    streams = np.where((known["stream"] == UNSET).all(), UNSET, kernels["stream"]).astype(known["stream"].dtype)
    return nearest_start(known["stream"], known["start"], streams, kernels["start"], SAME_START_NS)


class Counters:
    def __init__(self, spool: Spool) -> None:
        self.names: tuple[str, ...] = ()  # the vendor's columns, in its order
        self._spool = spool
        self._table: Table | None = None

    def add(self, starts: Array, streams: Array, values: Mapping[str, Array]) -> None:
        """For the kernels with these starts and streams, roughly in time order. The first call fixes the names."""
        if not (values and len(starts)):
            return
        if self._table is None:
            self.names = tuple(values)[:MAX_COUNTERS]
            fields = [*((name, "<i8") for name in ("start", "end", "stream")), ("values", "<f8", (len(self.names),))]
            self._table = Table(self._spool, np.dtype(fields))
        rows = np.zeros(len(starts), self._table.dtype)
        rows["start"], rows["end"], rows["stream"] = starts, starts, streams
        for place, name in enumerate(self.names):
            rows["values"][:, place] = values.get(name, np.nan)
        self._table.append(rows)

    def of(self, kernels: Array) -> Array:
        """A row for each kernel and a column for each name; NaN where there is no value."""
        values = np.full((len(kernels), len(self.names)), np.nan)
        if self._table is not None and len(kernels):
            starts = kernels["start"]
            rows = self._table.between(int(starts.min()) - SAME_START_NS, int(starts.max()) + SAME_START_NS)
            found = same_start(rows, kernels)
            values[found >= 0] = rows["values"][found[found >= 0]]
        return values
