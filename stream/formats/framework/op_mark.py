"""torch.op_mark: when each op entered and left torch_npu's task queue."""

from collections.abc import Sequence

import numpy as np

from ...columns.joins import pair_edges
from ...columns.rows import NO_TIME, OP, OpKind, columns, convert, join, pick
from ...store.clock import Clock, nearest
from ...store.store import Store
from ..common.slice_buffer import Inbox, Piece
from ..common.tlv import Fields, Layout, TlvReader

_RECORD = np.dtype([(name, "<i8") for name in ("time", "category", "flow", "thread", "process")])
LAYOUTS = (Layout("torch_npu 6.0+", 2, 1, 40, _RECORD), Layout("torch_npu up to 6.0.rc3", 1, 2, 40, _RECORD))
_EDGE = columns(i8="time flow", u4="thread name", u1="category")
DEQUEUE_BIT, END_BIT = 2, 1


class OpMarkReader:
    def __init__(self, inbox: Inbox, store: Store) -> None:
        self.inbox = inbox
        self.progress = NO_TIME
        self._store = store
        self._clock: Clock | None = None
        self._records = TlvReader(inbox, LAYOUTS, self._interpret, width=2)
        self._open = np.zeros(0, _EDGE)

    def read(self, piece: Piece | None, clocks: Sequence[Clock]) -> None:
        if (found := self._records.read(piece)) is None:
            return
        records, names, offsets = found
        if not len(records):
            return
        clock = self._clock = self._clock or nearest(clocks, records["time"])
        self._store.records[self.inbox.format] += len(records)
        sound = clock.plausible(records["time"])
        self._records.report_bad_times(offsets[~sound])
        edges = convert(records, _EDGE)
        edges["time"] = clock.to_ns(records["time"] * sound)
        edges["name"] = np.where(edges["category"] & DEQUEUE_BIT, names[:, 1], names[:, 0])
        edges = join((self._open, pick(edges, sound & (edges["category"] <= DEQUEUE_BIT | END_BIT))), _EDGE)
        if not len(edges):
            return
        self.progress = max(self.progress, int(edges["time"].max()))

        # A thread is in one enqueue and one dequeue at a time.
        lanes = edges["thread"].astype(np.int64) << 2 | edges["category"] & DEQUEUE_BIT
        starts, ends, self._open = map(edges.take, pair_edges(lanes, edges["category"] & END_BIT != 0))

        ops = convert(ends, OP)
        ops["start"], ops["end"], ops["number"] = starts["time"], np.maximum(starts["time"], ends["time"]), -1
        ops["kind"] = np.where(ends["category"] & DEQUEUE_BIT, OpKind.DEQUEUE, OpKind.ENQUEUE)
        self._store.queue_ops.append(ops)
        self._store.add_handoffs(ops)

    def _interpret(self, layout: Layout, rest: bytes, fields: Fields) -> tuple[int, int]:
        name, intern = fields.get(layout.first_field, ""), self._store.strings.intern
        return intern(f"Enqueue@{name}"), intern(f"Dequeue@{name}")
