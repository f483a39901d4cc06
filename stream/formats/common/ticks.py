"""The times of a framework's file."""

from collections.abc import Callable, Sequence

from ...columns.rows import Array
from ...store.clock import Clock, nearest

UNIX_NS = Clock(dated=False)  # passes times through, with no anchor to judge them by


class Ticks:
    """Keeps to the clock that fits the file's first record."""

    def __init__(self, report_bad_times: Callable[[Array], None]) -> None:
        self.clock: Clock | None = None
        self._report_bad_times = report_bad_times

    def to_ns(self, ticks: Array, offsets: Array, clocks: Sequence[Clock]) -> tuple[Array, Array]:
        """The times, and which of them can be right. The others are reported."""
        clock = self.clock = self.clock or nearest(clocks, ticks)
        sound = clock.plausible(ticks)
        self._report_bad_times(offsets[~sound])
        return clock.to_ns(ticks * sound), sound
