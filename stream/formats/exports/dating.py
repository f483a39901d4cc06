"""Exports up to 2023 count from the host's boot, and not from the Unix epoch."""

import numpy as np

from ...columns.rows import NO_TIME, Array
from ...store.clock import EARLIEST_NS
from ..file_format import Target, device_in


class DateVote:
    """Decides which of the two a file's times count from. The majority decides, since some times may be bad."""

    def __init__(self) -> None:
        self._dated = self._undated = 0

    def add(self, times: Array) -> None:
        dated = int(np.count_nonzero(times >= EARLIEST_NS))
        self._dated += dated
        self._undated += int(np.count_nonzero(times > 0)) - dated

    @property
    def is_dated(self) -> bool:
        return self._dated >= max(1, self._undated)

    def shift(self, target: Target, path: str) -> int | None:
        """What to add to the file's times. It is None if nothing gives them a date."""
        if self.is_dated:
            return 0
        if (prof := target.prof) is None:
            return None
        own = prof.device_controls.get(-1 if (device := device_in(path)) is None else device)
        controls = filter(None, (own, prof.host_control, *prof.device_controls.values()))
        clock = next(filter(None, (control.monotonic_clock() for control in controls)), None)
        return clock.anchor_ns - clock.anchor_ticks if clock else None


def add_shift(rows: Array, shift: int | None, zero_is_time: bool = False) -> None:
    """A start that stands for a missing time stays as it is, so that it is seen to be bad."""
    if shift:
        shifts = np.where(rows["start"] >= (0 if zero_is_time else 1), shift, 0)
        rows["start"] += shifts
        rows["end"] += np.where(rows["end"] == NO_TIME, 0, shifts)
