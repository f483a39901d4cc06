"""What the interpreters of a trace's threads share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...columns.rows import UNSET, Array, convert
from ..file_format import Content, Target
from ..staging import StagedDevice
from .events import Columns, EventKind, Lane, number_in

Handler: TypeAlias = Callable[[Array], None]  # takes rows of EVENT, all of one lane


def thread_of(lane: Lane) -> int:
    return number_in(lane.tid) & UNSET


def on_thread(lane: Lane, rows: Array, dtype: np.dtype[Any]) -> Array:
    converted = convert(rows, dtype)
    converted["thread"] = thread_of(lane)
    return converted


class Lanes:
    """`shifts` has the files that count, with None for those whose times have no date."""

    def __init__(self, target: Target, columns: Columns, shifts: dict[str, int | None]) -> None:
        self.target, self.staging, self.strings = target, target.staging, target.store.strings
        self.all = [lane for lane in columns.lanes if lane.file in shifts]
        self.labels, self.has_linked_calls = columns.labels, columns.has_linked_calls
        self.is_dated = all(shift is not None for shift in shifts.values())
        self.has_gpu = any(lane.kind in (EventKind.GPU_TASK, EventKind.GPU_CALL) for lane in self.all)

    def gives(self, content: Content) -> bool:
        return content in self.target.contents

    def process(self, lane: Lane) -> str:
        return self.labels.get((lane.file, "process_name", lane.pid, 0), "")

    def title(self, lane: Lane) -> str:
        return self.labels.get((lane.file, "thread_name", lane.pid, lane.tid), "")

    def device(self, number: int) -> StagedDevice:
        device = self.staging.device(number)
        device.dated = self.is_dated
        return device
