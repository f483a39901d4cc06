"""Counter ticks to nanoseconds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..columns.rows import SECOND, Array

# A time further than this from the capture's start is damage, and would make every open step look finished.
PLAUSIBLE_NS = 400 * 86_400 * SECOND
EARLIEST_NS = 10**18  # 2001. A smaller time counts from the host's boot
UNANCHORED_LIMIT = 2**61


@dataclass(frozen=True)
class Clock:
    mhz: float = 1000.0
    anchor_ticks: int = 0
    anchor_ns: int = 0
    timed: bool = True  # false: the frequency is unknown, and ticks pass through only to be compared
    dated: bool = True  # false: the times do not count from the Unix epoch

    def to_ns(self, ticks: Array) -> Array:
        elapsed: Array = ticks.astype(np.int64, copy=False) - self.anchor_ticks
        if self.mhz in (100, 50):
            elapsed *= int(1000 / self.mhz)  # the usual counters tick in whole nanoseconds
        elif self.mhz != 1000:
            # Only the difference is small enough to pass through a float.
            elapsed = (elapsed * 1000.0 / self.mhz).astype(np.int64)
        return elapsed + self.anchor_ns

    def to_ticks(self, ns: int) -> int:
        return self.anchor_ticks + self.ticks_in(max(-PLAUSIBLE_NS, min(ns - self.anchor_ns, PLAUSIBLE_NS)))

    def ticks_in(self, ns: int) -> int:
        return int(ns * self.mhz / 1000)

    def plausible(self, ticks: Array) -> Array:
        reach = self.ticks_in(PLAUSIBLE_NS if self.dated else UNANCHORED_LIMIT)
        signed = np.ascontiguousarray(ticks, np.int64)
        return (signed > max(0, self.anchor_ticks - reach)) & (signed < min(self.anchor_ticks + reach, 2**62))


def nearest(clocks: Sequence[Clock], ticks: Array) -> Clock:
    """The clock that puts a file's first time closest to the capture's start: the file does not say which it used."""
    first = int(ticks[0])
    return min(clocks, key=lambda clock: abs(first - clock.anchor_ticks) / clock.mhz)
