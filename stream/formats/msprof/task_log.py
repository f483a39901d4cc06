"""The device's log of task starts and ends (stars_soc or hwts), paired into runs."""

import numpy as np

from ...columns.joins import Keyed, pair_edges
from ...columns.rows import NO_TIME, Array, columns, join, pick
from ...store.clock import Clock
from ..common.slice_buffer import Inbox, Piece
from .records import RecordReader, layout
from .vocabulary import QUEUE_ENTRIES, QUEUE_ENTRIES_V6, SUBTASKS

MAGIC = 0x6BD3
WHOLE = 0xFFFF  # the context of a task itself, as against its subtasks
UNKNOWN_TYPE, SUBTASK_TYPE, V6_TYPE = 255, 256, 512
DEVICE_TYPES = {
    first + number: name
    for first, names in ((0, QUEUE_ENTRIES), (SUBTASK_TYPE, SUBTASKS), (V6_TYPE, QUEUE_ENTRIES_V6))
    for number, name in names.items()
}

# `key` is stream, task and context. `hidden` marks a task whose subtasks are shown in its place.
RUN = columns(i8="start end key", u2="type", u1="is_end hidden")

_HEAD = {"head": (0, "<u2"), "magic": (2, "<u2"), "time": (8, "<i8")}
_STARS = layout(64, **_HEAD, a=(4, "<u2"), b=(6, "<u2"), subtask_type=(16, "u1"), context=(18, "<u2"))
_STARS_V6 = layout(32, **_HEAD, task=(4, "<u4"))
_HWTS = layout(64, **_HEAD, task=(6, "<u2"), stream=(16, "<u4"))
_SUBTASK_START, _SUBTASK_END = 34, 35
_EVENT_RECORD, _PLACE_HOLDER = 4, 3


def run_key(stream: Array | int, task: Array, context: Array | int = WHOLE) -> Array:
    key: Array = (np.asarray(stream, np.int64) & 0x7FFF) << 48 | task.astype(np.int64) << 16 | context
    return key


def unpack_ids(a: Array, b: Array, wide: bool, never_swapped: Array | bool = False) -> tuple[Array, Array]:
    """Stream and task from the two words that hold them."""
    if wide:
        swapped = (a & 0x8000 != 0) & ~np.asarray(never_swapped)
        return np.where(swapped, b, a) & 0x7FFF, np.where(swapped, b & 0x8000 | a & 0x7FFF, b)
    split = a & 0x1000 != 0
    swapped = ~split & (a & 0x2000 != 0)
    task = np.where(split, b & 0x1FFF | a & 0xE000, np.where(swapped, b & 0xF000 | a & 0xFFF, b))
    return np.where(swapped, b, a) & 0x7FF, task


class TaskLog:
    def __init__(self, inbox: Inbox, clock: Clock, is_v6: bool) -> None:
        self.inbox = inbox
        self.progress = NO_TIME
        self.running = np.zeros(0, RUN)
        self.clock = clock
        self._dtype = _HWTS if inbox.format == "hwts" else _STARS_V6 if is_v6 else _STARS
        self._records = RecordReader(inbox, self._dtype, MAGIC)

    def read(self, piece: Piece | None, wide: bool) -> tuple[Array, int]:
        """The runs that ended, in that order, and the number of records."""
        records = self._records.read(piece)
        kind = records["head"] & (7 if self._dtype is _HWTS else 63)
        has_subtasks = self._dtype is _STARS
        wanted = (kind <= 1) | has_subtasks & ((kind == _SUBTASK_START) | (kind == _SUBTASK_END))
        edges = self._edges(self._records.timely(records, self.clock, exempt=~wanted), wide)
        self.progress = int(edges["start"].max(initial=self.progress))
        return self._pair(join((self.running, edges), RUN)), len(records)

    def _edges(self, records: Array, wide: bool) -> Array:
        edges = np.zeros(len(records), RUN)
        edges["start"] = self.clock.to_ns(records["time"])
        edges["is_end"] = records["head"] & 1
        edges["type"] = entry = records["head"] >> 10
        if self._dtype is _HWTS:
            edges["key"], edges["type"] = run_key(records["stream"] % 2048, records["task"]), UNKNOWN_TYPE
        elif self._dtype is _STARS_V6:
            edges["key"], edges["type"] = run_key(0, records["task"]), entry + V6_TYPE
        else:
            is_subtask = records["head"] & 63 >= _SUBTASK_START
            plain = (entry == _PLACE_HOLDER) | (entry == _EVENT_RECORD)
            ids = unpack_ids(records["a"], records["b"], wide, plain)
            edges["key"] = run_key(*ids, np.where(is_subtask, np.minimum(records["context"], WHOLE - 1), WHOLE))
            edges["type"] = np.where(is_subtask, records["subtask_type"].astype(np.uint16) + SUBTASK_TYPE, entry)
        return edges

    def _pair(self, edges: Array) -> Array:
        if not len(edges):
            return edges
        keys, is_end = edges["key"], edges["is_end"] == 1
        is_whole = keys & WHOLE == WHOLE
        if len(subtasks := np.flatnonzero(~is_whole)):
            wholes = np.flatnonzero(is_whole)
            enclosing = Keyed(keys[wholes], wholes).latest(keys[subtasks] | WHOLE, subtasks)
            edges["hidden"][wholes[enclosing[enclosing >= 0]]] = True
        starts, ends, unfinished = pair_edges(keys, is_end)
        runs, self.running = edges.take(starts), edges.take(unfinished)
        runs["end"] = edges["start"][ends]
        return pick(runs, runs["end"] >= runs["start"])
