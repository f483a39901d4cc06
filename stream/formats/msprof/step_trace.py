"""ts_track: the marks that graphs and mstx leave on the device. They land at stop, so they are read then."""

from collections.abc import Iterator

import numpy as np

from ...columns.joins import groups
from ...columns.rows import MARK, Array, columns, convert, join, pick
from ...columns.scratch import Spool
from ...columns.table import Table
from ...store.clock import Clock
from ..common.slice_buffer import Inbox, Piece
from .records import RecordReader, layout

RECORD_BYTES = 40  # there is no magic, but each record states this size
_HEAD = {"kind": (1, "u1"), "magic": (2, "<u2"), "time": (8, "<i8"), "index": (16, "<i8"), "model": (24, "<i8")}
_RECORD = layout(RECORD_BYTES, **_HEAD, stream=(32, "<u2"), tag=(36, "<u2"))
_RECORD_V6 = layout(RECORD_BYTES, **_HEAD, tag=(32, "<u2"), stream=(34, "<u2"))
_STEP_TRACE = 10
_STEP_TAGS, _MODEL_TAGS, _MSTX_TAGS = (60000, 60001), (0, 1), (11, 12)
_TAGGED = columns(i8="start end index model", u2="stream tag")


class StepTrace:
    def __init__(self, inbox: Inbox, spool: Spool, clock: Clock, is_v6: bool) -> None:
        self.inbox = inbox
        self._clock = clock
        self._records = RecordReader(inbox, _RECORD_V6 if is_v6 else _RECORD, RECORD_BYTES)
        self._tags = Table(spool, _TAGGED)

    def read(self, piece: Piece | None) -> int:
        records = self._records.read(piece)
        wanted = (records["kind"] == _STEP_TRACE) & np.isin(records["tag"], _STEP_TAGS + _MODEL_TAGS + _MSTX_TAGS)
        kept = self._records.timely(records, self._clock, exempt=~wanted)
        tags = convert(kept, _TAGGED)
        tags["start"] = tags["end"] = self._clock.to_ns(kept["time"])
        self._tags.append(tags)
        return len(records)

    def marks(self) -> Array:
        """The steps that the framework tagged; failing those, the runs of the model that took the most time."""
        runs = next(self._runs(_STEP_TAGS, by_model=False), None)
        if runs is None:
            models = self._runs(_MODEL_TAGS, by_model=True)
            runs = max(models, key=lambda own: (own["end"] - own["start"]).sum(), default=np.zeros(0, _TAGGED))
        marks = convert(runs, MARK)
        marks["index"] = np.arange(len(marks))
        marks["number"] = runs["index"] if (np.diff(runs["index"]) > 0).all() else marks["index"] + 1
        return marks

    def annotations(self) -> Array:
        """mstx marks, and ranges from the two records with one id."""
        tags = self._with(_MSTX_TAGS)
        tags = tags.take(np.lexsort((tags["start"], tags["index"])))
        _, firsts = np.unique(tags["index"], return_index=True)
        annotations = tags.take(firsts)
        annotations["end"] = np.maximum.reduceat(tags["end"], firsts)
        return annotations

    def _with(self, tags: tuple[int, int]) -> Array:
        return join((pick(rows, np.isin(rows["tag"], tags)) for rows in self._tags.in_order()), _TAGGED)

    def _runs(self, tags: tuple[int, int], by_model: bool) -> Iterator[Array]:
        edges = self._with(tags)
        for _, members in groups(edges["model"] * by_model):
            own = edges.take(members)
            starts = np.flatnonzero((own["tag"][:-1] == tags[0]) & (own["tag"][1:] == tags[1]))
            if len(starts):
                runs = own.take(starts)
                runs["end"] = own["end"][starts + 1]
                yield runs
