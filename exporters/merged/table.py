"""The table of collectives: a row for each one on each rank."""

import csv
from collections.abc import Sequence
from typing import TextIO

import numpy as np

from ...stream.columns.rows import Array
from ...stream.store.op_types import collective_type
from ..writing.output import as_text
from .summary import RankSummary

HEADER = (
    "collective step name type group bytes who rank device start_ns duration_ns "
    "ranks wait_ns transfer_ns last last_rank margin_ns certain clock_error_ns"
).split()
BATCH_ROWS = 8192


class CollectivesTable:
    """Starts count from `base_ns`, as in the trace. What is unknown is empty."""

    def __init__(self, file: TextIO, base_ns: int) -> None:
        self._writer, self._base_ns, self._count = csv.writer(file), base_ns, 0
        self._writer.writerow(HEADER)

    def add(self, members: Sequence[RankSummary], texts: Sequence[str], rows: Array, met: Array, chosen: Array) -> None:
        """The chosen places among one window's rows, by when their collective's last rank came."""
        if not len(chosen):
            return
        meeting = met["meeting"][chosen]
        order = chosen[np.lexsort((rows["member"][chosen], meeting, rows["start"][met["last"][chosen]]))]
        numbers = self._count + np.cumsum(np.diff(met["meeting"][order], prepend=-1) != 0)
        self._count = int(numbers[-1])
        for first in range(0, len(order), BATCH_ROWS):
            places = order[first : first + BATCH_ROWS]
            own, found = rows.take(places), met.take(places)
            batch = zip(
                numbers[first : first + BATCH_ROWS].tolist(),
                own[["member", "step", "name", "kind", "group_name", "bytes", "start", "end"]].tolist(),
                found[["size", "wait", "margin", "is_certain"]].tolist(),
                rows["member"][found["last"]].tolist(),
                strict=True,
            )
            for number, (member, step, name, kind, group, size, start, end), figures, last in batch:
                (ranks, wait, margin, is_certain), who = figures, members[member]
                what = None if step < 0 else step, texts[name], collective_type(texts[kind]), texts[group], size or None
                where = who.name, who.rank, who.device, start - self._base_ns, end - start, ranks
                split = wait, end - start - wait, members[last].name, members[last].rank, margin
                known = (*split, "yes" if is_certain else "no") if ranks > 1 else (None,) * 6
                self._writer.writerow(map(as_text, (number, *what, *where, *known, who.error_ns)))
