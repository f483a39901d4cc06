"""What the alerts need to know of a series' spikes."""

from collections import Counter, deque

from ..stream.baseline import STEP, figures_of
from ..stream.detector import SIGNALS
from ..stream.monitor import Spike

RECENT_STEPS = 100


class SpikeCounts:
    def __init__(self, has_phases: bool) -> None:
        self._none = dict.fromkeys(SIGNALS if has_phases else (STEP,), 0)
        self.total, self.periodic = Counter(self._none), Counter(self._none)
        self.regressions = 0
        self.last_time: dict[str, float] = {}
        self.last_excess_ns: dict[str, int] = {}
        self._recent: deque[tuple[str, ...]] = deque(maxlen=RECENT_STEPS)

    @property
    def recent(self) -> dict[str, int]:
        return self._none | Counter(signal for signals in self._recent for signal in signals)

    def add(self, spike: Spike | None, now: float) -> None:
        """Takes every judged step."""
        signals = spike.signals if spike and not spike.period else ()
        self._recent.append(signals)
        if spike is None:
            return
        (self.periodic if spike.period else self.total).update(spike.signals)
        self.regressions += spike.begins_regression
        for signal in signals:
            self.last_time[signal] = now
            self.last_excess_ns[signal] = figures_of(spike.step)[signal] - spike.normal[signal]
        if spike.period:
            # Its earlier returns could not be told from other spikes. They must not add up to a page now.
            for signal in spike.signals:
                self._forgive(signal, spike.period)

    def _forgive(self, signal: str, period: int) -> None:
        for place in range(len(self._recent) - 1 - period, -1, -period):
            self._recent[place] = tuple(each for each in self._recent[place] if each != signal)
