"""Where formats that are not in time order leave their rows, in any order. `importing` moves them to the store."""

from typing import Any

import numpy as np

from ..columns.external_sort import Sorter
from ..columns.rows import COLLECTIVE, MARK, NEVER, NO_TIME, OP, SPAN, TASK, UNSET, columns
from ..columns.scratch import Spool
from ..results import Step
from ..store.problems import TooLarge

MAX_DEVICES = 64  # a host has up to 16
MAX_AT_ONE_TIME = 65_536  # rows with one time cannot be parted into batches


def _by_time(spool: Spool, dtype: np.dtype[Any], key: str = "start") -> Sorter:
    return Sorter(spool, dtype, key, MAX_AT_ONE_TIME)


def _dropped(holder: object) -> int:
    return sum(each.dropped for each in vars(holder).values() if isinstance(each, Sorter))


def _linking(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([*((name, dtype[name]) for name in dtype.names or ()), ("link", "<i8")], align=True)


# `link` is the id that a launch call shares with what it launched, or -1.
STAGED_CALL, STAGED_TASK, STAGED_COLLECTIVE = map(_linking, (SPAN, TASK, COLLECTIVE))
# One end of an arrow from the host to the device. On the device, `thread` is the stream.
ARROW = columns(i8="start end link", u4="thread")
ON_COLLECTIVES = 1 << 31  # in that, for an arrow that ends at a collective


def unlinked(dtype: np.dtype[Any], count: int) -> np.ndarray[Any, Any]:
    """Staged tasks or collectives of which nothing is known yet."""
    rows = np.zeros(count, dtype)
    rows["launch"], rows["call"], rows["link"] = NO_TIME, NO_TIME, -1
    for name in {"model", "context"} & set(dtype.names or ()):
        rows[name] = UNSET
    return rows


class StagedDevice:
    def __init__(self, spool: Spool) -> None:
        self.tasks = _by_time(spool, STAGED_TASK)
        self.collectives = _by_time(spool, STAGED_COLLECTIVE)
        self.marks = _by_time(spool, MARK)  # the device's own steps: `start`, `end` and `number`
        self.descriptions = _by_time(spool, TASK)  # types and shapes from a table, for the tasks that start then
        self.arrows = Sorter(spool, ARROW, "link")
        self.bounds = NEVER, NO_TIME  # of the vendor's Overlap Analysis, where the capture states them
        self.dated = True  # false: its times do not count from the Unix epoch
        self.steps_are_stated = False  # the marks are the framework's steps, though they come from the device's rows


class Staging:
    def __init__(self, spool: Spool) -> None:
        self.ops = _by_time(spool, OP, "end")  # the order in which a framework writes them; step marks are among them
        self.queue_ops = _by_time(spool, OP)
        self.handoffs = _by_time(spool, ARROW)  # where each op that was handed over begins
        self.has_marks = False
        self.spare_marks = _by_time(spool, OP)  # from a table of steps, for when the ops have none
        self.ops_are_dated = True
        self.is_damaged = False  # rows were lost, and nothing says whose
        self.cpu_kernels = _by_time(spool, SPAN)
        self.calls = _by_time(spool, STAGED_CALL)
        self.arrows = Sorter(spool, ARROW, "link")
        self.devices: dict[int, StagedDevice] = {}
        self.whole_until = NEVER
        self.may_repeat = False  # several files can hold the same row
        self.framework: str | None = None
        self.rank: int | None = None
        self.worker: str | None = None
        self.notes: list[str] = []  # why the capture gives fewer results than it could
        self.stated_steps: list[Step] = []  # from a table of totals, if the capture has nothing better
        self._spool = spool

    @property
    def dropped(self) -> int:
        """Rows beyond MAX_AT_ONE_TIME, once they have been published."""
        return sum(map(_dropped, (self, *self.devices.values())))

    def cut_short(self, time: int | None) -> None:
        """Any row from this time on may be missing, or with None any row at all."""
        self.whole_until = min(self.whole_until, NO_TIME if time is None else time)

    def device(self, number: int) -> StagedDevice:
        if number not in self.devices:
            if len(self.devices) == MAX_DEVICES:
                raise TooLarge(f"it names more than {MAX_DEVICES} devices")
            self.devices[number] = StagedDevice(self._spool)
        return self.devices[number]
