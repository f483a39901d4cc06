"""Simulated time is Unix ns; these are the counters that the files hold instead."""

from dataclasses import dataclass

US = 1_000
MS = 1_000_000
SECOND = 1_000_000_000
HOST_MHZ = 100
GRAIN = 20
"""Every time is a multiple of the slowest counter's tick, so that no conversion rounds."""


def grain(ns: float) -> int:
    return int(ns) // GRAIN * GRAIN


@dataclass(frozen=True, slots=True)
class Clock:
    boot_ns: int
    device_mhz: int
    skew_ns: int
    ahead_ns: int = 0
    """Of the host's wall clock, in whole microseconds."""
    fast_ppm: int = 0
    """Of both counters, which gain from `anchored_ns` on."""
    anchored_ns: int = 0

    def wall(self, ns: int) -> int:
        return ns + self.ahead_ns

    def monotonic(self, ns: int) -> int:
        return ns - self.boot_ns

    def host(self, ns: int) -> int:
        # The counters start before the kernel's clock does; a reader that skips an anchor must come out wrong.
        return self._counted(ns) // 10 + 6_867_000_000

    def device_anchor(self, ns: int) -> int:
        return self._counted(ns) * self.device_mhz // 1000 + 3_141_000_000

    def device(self, ns: int) -> int:
        return self.device_anchor(ns - self.skew_ns)

    def _counted(self, ns: int) -> int:
        return ns - self.boot_ns + (ns - self.anchored_ns) * self.fast_ppm // 1_000_000
