"""The figures of one run, worker and device, across all its captures."""

from bisect import bisect_left
from typing import NamedTuple

from ..stream.columns import SECOND
from ..stream.results import PHASES, Finished, Step
from ..stream.window import Window

_EACH_DECADE = 10, 15, 20, 30, 50, 70
DURATION_BUCKETS = (
    0.001,
    0.003,
    *(each * 10**power / 1000 for power in range(4) for each in _EACH_DECADE),
    100,
    300,
    1000,
)


class Labels(NamedTuple):
    run: str
    worker: str
    device: str  # empty for a capture that has none


class RankInfo(NamedTuple):
    rank: str = ""
    stage: str = ""
    framework: str = ""
    version: str = ""


class Series:
    def __init__(self, labels: Labels, window_steps: int) -> None:
        self.labels = labels
        self.info = RankInfo()
        self.window = Window(window_steps)
        self.steps = 0
        self.bucket_counts = [0] * (len(DURATION_BUCKETS) + 1)
        self.duration_ns = 0
        self.phase_ns = dict.fromkeys(PHASES if labels.device else (), 0)
        self.last = Step()
        self.last_end = 0.0

    def learn(self, info: RankInfo) -> None:
        """A new window says nothing of its rank until it stops, so what its predecessor said stands."""
        self.info = RankInfo(*(new or old for new, old in zip(info, self.info, strict=True)))

    def count(self, finished: Finished, written_at: float) -> None:
        """Everything but the phase counters. `written_at` stands in for the end of a step that has no date."""
        step = finished.step
        self.steps += 1
        if step.duration_ns is not None:
            self.bucket_counts[bisect_left(DURATION_BUCKETS, step.duration_ns / SECOND)] += 1
            self.duration_ns += step.duration_ns
        end = written_at if step.start_ns is None else (step.start_ns + (step.duration_ns or 0)) / SECOND
        # An old capture may be read after a newer one.
        if end >= self.last_end:
            self.last, self.last_end = step, end
            self.window.add(finished)
