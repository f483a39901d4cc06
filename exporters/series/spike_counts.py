"""What the alerts need to know of a series' spikes."""

from collections import Counter, deque

from ...stream.spikes.baseline import STEP
from ...stream.spikes.detector import SIGNALS
from ...stream.spikes.monitor import Spike

RECENT_STEPS = 100


class SpikeCounts:
    def __init__(self, has_phases: bool) -> None:
        self._none = dict.fromkeys(SIGNALS if has_phases else (STEP,), 0)
        self.total, self.periodic = Counter(self._none), Counter(self._none)
        self.regressions = 0
        self.last_time: dict[str, float] = {}
        self.last_excess_ns: dict[str, int] = {}
        self._recent: deque[tuple[int, set[str]]] = deque(maxlen=RECENT_STEPS)  # each step's number and signals

    @property
    def recent(self) -> dict[str, int]:
        return self._none | Counter(signal for _, signals in self._recent for signal in signals)

    def add(self, number: int, spike: Spike | None, now: float) -> None:
        """Takes every judged step."""
        signals = set(spike.signals if spike and not spike.period else ())
        self._recent.append((number, signals))
        if spike is None:
            return
        (self.periodic if spike.period else self.total).update(spike.signals)
        for signal in signals:
            self.last_time[signal] = now
            self.last_excess_ns[signal] = spike.figures[signal] - spike.normal[signal]
        # Its earlier occurrences looked like ordinary spikes. They must not add up to a page now.
        if spike.period:
            for earlier, its_signals in self._recent:
                if (number - earlier) % spike.period == 0:
                    its_signals.difference_update(spike.signals)
