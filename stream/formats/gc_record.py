"""torch.gc_record: Python's garbage collections, which torch_npu writes at stop if `gc_detect_threshold` is set."""

from collections.abc import Sequence

import numpy as np

from ..clock import Clock, nearest
from ..columns import OP, OpKind, pick
from ..inbox import Inbox, Piece
from ..problems import Damage
from ..store import Store

_RECORD = np.dtype([(name, "<i8") for name in ("process", "start", "end")])


class GcReader:
    def __init__(self, inbox: Inbox, store: Store) -> None:
        self.inbox = inbox
        self._store = store
        self._carry = b""
        self._offset = 0

    def read(self, piece: Piece | None, clocks: Sequence[Clock]) -> None:
        inbox, data = self.inbox, self._carry + (piece.data if piece else b"")
        records = np.frombuffer(data, _RECORD, len(data) // _RECORD.itemsize)
        offsets = self._offset + _RECORD.itemsize * np.arange(len(records))
        self._carry, self._offset = data[records.nbytes :], self._offset + records.nbytes
        if piece is None and self._carry:
            cause = f"the file ends {len(self._carry)} bytes into a record"
            inbox.problems.report(inbox.name, self._offset, inbox.format, Damage.TORN_TAIL, cause)
        if not len(records):
            return
        clock = nearest(clocks, records["start"])
        sound = (
            clock.plausible(records["start"]) & clock.plausible(records["end"]) & (records["end"] >= records["start"])
        )
        inbox.report_bad_times(inbox.name, offsets[~sound])
        records = pick(records, sound)
        pauses = np.zeros(len(records), OP)
        pauses["start"], pauses["end"] = clock.to_ns(records["start"]), clock.to_ns(records["end"])
        pauses["thread"], pauses["flow"], pauses["number"] = records["process"], -1, -1
        pauses["name"], pauses["kind"] = self._store.strings.intern("GC"), OpKind.GC
        self._store.records[inbox.format] += len(pauses)
        self._store.pauses.append(pauses)
