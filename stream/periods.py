"""Tells the spikes that return every N steps, as checkpoints and evaluation do, from those that chance lines up."""

from collections import OrderedDict

REMEMBERED = 128
SIMILAR = 2.0  # how many times larger one return may be than another


class Periods:
    def __init__(self) -> None:
        self._spikes: OrderedDict[int, tuple[str, int]] = OrderedDict()  # by step: its worst phase, and by how much
        self._first: int | None = None
        self._last = self._last_normal = -1

    def note(self, number: int, is_normal: bool) -> None:
        """Takes every step. Numbers that fall mean a restart, after which the earlier spikes say nothing."""
        if self._first is None or number < self._last - REMEMBERED or number < self._first:
            self._spikes.clear()
            self._first = number
        self._last, self._last_normal = number, number if is_normal else self._last_normal

    def period_of(self, number: int, phase: str, excess_ns: int) -> int | None:
        alike = {
            step
            for step, (its_phase, its_excess) in self._spikes.items()
            if its_phase == phase and excess_ns / SIMILAR <= its_excess <= excess_ns * SIMILAR
        }
        self._spikes[number] = phase, excess_ns
        if len(self._spikes) > REMEMBERED:
            self._spikes.popitem(last=False)
        # With no normal step between, it is a lasting change.
        for period in sorted(number - step for step in alike if step < self._last_normal < number):
            # Twice is enough if the period counts from the job's start, and thrice if nothing earlier was seen.
            from_start = number - 2 * period in (-1, 0, 1) and period >= 10
            unseen = number - 3 * period <= (self._first or 0)
            if from_start or (number - 2 * period in alike and (unseen or number - 3 * period in alike)):
                return period
        return None
