"""op_range: the framework's ops, step marks and thread hand-offs. MindSpore 2.3 to 2.10, and torch_npu."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...columns.rows import NO_TIME, OP, Array, OpKind, pick
from ...store.clock import Clock, nearest
from ...store.op_types import range_meaning
from ...store.problems import Damage
from ...store.store import Store
from ..common.slice_buffer import Inbox, Piece
from ..common.tlv import Fields, Layout, TlvReader
from . import mindspore_names


@dataclass(frozen=True)
class RangeLayout(Layout):
    details: tuple[tuple[int, str], ...]


SHAPES, TYPES, STACK, MODULES, FLOPS = "Input Dims", "Input type", "Call stack", "Module Hierarchy", "flops"
TENSORS, SCALARS, CUSTOM = "Input tensors", "Concrete Inputs", "Custom info"
_EARLY = ((4, TYPES), (5, SHAPES), (6, STACK), (7, MODULES), (8, FLOPS), (9, CUSTOM))
_TORCH_RC3 = ((4, TYPES), (5, SHAPES), (6, TENSORS), (7, SCALARS), (8, STACK), (9, MODULES), (10, FLOPS))
_TORCH = ((3, TYPES), (4, SHAPES), (5, TENSORS), (6, "Input tensor lists"), *_TORCH_RC3[3:])

_COMMON = ["start", "end", "number", "process", "thread", "end_thread", "forward_thread"]
_PLAIN = np.dtype([(name, "<i8") for name in _COMMON])
_FLOW = np.dtype([(name, "<i8") for name in [*_COMMON, "flow"]])
_COUNTED = np.dtype([(name, "<i8") for name in [*_COMMON, "flow", "counter"]])
_INDEXED = np.dtype([*((name, "<i8") for name in ("thread", "flow", "counter", "start", "end")), ("process", "<i4")])
_INDEXES = struct.Struct("<3Hb3?")

MINDSPORE_2_6 = RangeLayout("MindSpore 2.6+", 0, 13, 54, _INDEXED, ((17, CUSTOM),))
LAYOUTS = (
    MINDSPORE_2_6,
    RangeLayout("MindSpore 2.4-2.5", 1, 3, 74, _COUNTED, _EARLY),
    RangeLayout("MindSpore 2.3", 1, 3, 73, _COUNTED, _EARLY),
    RangeLayout("MindSpore 2.3 development", 1, 3, 65, _FLOW, _EARLY),
    RangeLayout("torch_npu 6.0+", 1, 2, 58, _PLAIN, _TORCH),
    RangeLayout("torch_npu 6.0.rc3", 1, 3, 58, _PLAIN, _TORCH_RC3),
    RangeLayout("MindSpore 2.3 rc or torch_npu 6.0.rc2", 1, 3, 57, _PLAIN, _EARLY),
)


class OpRangeReader:
    def __init__(self, inbox: Inbox, store: Store) -> None:
        self.inbox = inbox
        self._store = store
        self._clock: Clock | None = None
        self._records = TlvReader(inbox, LAYOUTS, self._interpret, width=4)
        self._last_mark = NO_TIME
        self._is_torch = inbox.name.endswith("torch.op_range")
        store.strings.placeholders = mindspore_names.late_events(is_2_6_0=False)

    @property
    def layout(self) -> str | None:
        return self._records.layout.name if self._records.layout else None

    def read(self, piece: Piece | None, clocks: Sequence[Clock]) -> None:
        if (found := self._records.read(piece)) is None:
            return
        records, meanings, offsets = found
        holes = np.array(self._records.holes, np.int64)
        if not len(records):
            self._store.add_ops(np.zeros(0, OP), holes * 0)
            return
        clock = self._clock = self._clock or nearest(clocks, records["end"])
        ops = np.zeros(len(records), OP)
        ops["name"], ops["detail"], ops["kind"], step_numbers = meanings.T
        present = records.dtype.names or ()
        ops["thread"] = records["thread"]
        ops["flow"] = records["flow"] if "flow" in present else -1
        ops["number"] = records["number"] if self._is_torch and "number" in present else -1
        ops["forward_thread"] = records["forward_thread"] if "forward_thread" in present else 0
        np.copyto(ops["number"], step_numbers, where=step_numbers >= 0)
        begun = records["start"] != 0  # a range that was already open when recording began
        sound = clock.plausible(records["start"]) & clock.plausible(records["end"])
        self._records.report_bad_times(offsets[begun & ~sound])
        ops["start"] = clock.to_ns(records["start"] * sound)
        # A hand-off's end is read before its start.
        ops["end"] = np.maximum(clock.to_ns(records["end"] * sound), ops["start"])
        self._store.records[self.inbox.format] += len(ops)
        self._demote_misplaced_marks(ops, np.flatnonzero(sound & (ops["kind"] == OpKind.MARK)), offsets)
        self._store.add_ops(pick(ops, sound), offsets[sound].searchsorted(np.append(holes, offsets[begun & ~sound])))

    def _demote_misplaced_marks(self, ops: Array, marks: Array, offsets: Array) -> None:
        starts = np.append(self._last_mark, ops["start"][marks])
        self._last_mark = int(starts[-1])
        if len(misplaced := marks[np.diff(starts) <= 0]):
            ops["kind"][misplaced], inbox = OpKind.IDLE, self.inbox
            cause = "this step mark is not later than the one before it, and makes no step"
            inbox.problems.report(
                inbox.name, int(offsets[misplaced[0]]), inbox.format, Damage.BAD_TIME, cause, len(misplaced)
            )

    def _interpret(self, layout: RangeLayout, rest: bytes, fields: Fields) -> tuple[int, int, int, int]:
        is_frame, event = False, None
        if layout is MINDSPORE_2_6:
            module, event, stage, _, by_text, is_stage, is_frame = _INDEXES.unpack(rest)
            name = mindspore_names.display_name(fields, module, event, stage, by_text, is_stage, is_frame)
        else:
            name = fields.get(layout.first_field, "")
        kind, step = range_meaning(name)
        if kind == OpKind.MARK and event == mindspore_names.MARK_EVENT_IN_2_6_0:
            self._store.strings.placeholders = mindspore_names.late_events(is_2_6_0=True)
        details = {label: text for field, label in layout.details if (text := fields.get(field, "").removeprefix(";"))}
        kind = OpKind.FRAME if is_frame and kind != OpKind.MARK else kind
        strings = self._store.strings
        return strings.intern(name), strings.intern_object(details), kind, step
