"""The figures of one run, worker and device, across all its captures."""

from bisect import bisect_left
from collections import Counter, deque
from statistics import median_low
from typing import NamedTuple

from ...stream.columns.rows import SECOND
from ...stream.results import PHASES, Finished, Step
from ...stream.spikes.baseline import figures_of
from ...stream.spikes.monitor import Monitor, Spike
from .kernel_totals import Work
from .labels import Labels, RankInfo
from .quantiles import LEAST_STEPS, Recent
from .run_state import Activity
from .spike_counts import SpikeCounts

_EACH_DECADE = 10, 15, 20, 30, 50, 70
DURATION_BUCKETS = (
    0.001,
    0.003,
    *(each * 10**power / 1000 for power in range(4) for each in _EACH_DECADE),
    100,
    300,
    1000,
)
SUMMED = "overlapped_ns", "preparing_ns", "data_wait_ns", "kernels", "linked_kernels"
OLD_LINKED_STEPS = 32  # of a backlog: as many as advice looks at
OTHER_JOB_SHARE = 0.05
OVERTAKING_SECONDS = 10  # two windows that are read at the same time may finish in either order


class Arrival(NamedTuple):
    """Times are Unix seconds."""

    now: float
    written_at: float  # stands in for the end of a step that has no date
    is_old: bool  # it was on disk before the daemon started, and must fire nothing
    level: int = 0  # the profiler's


def _size(step: Step) -> int:
    return step.kernels or step.host_ops or 0


class Series:
    def __init__(self, labels: Labels, window_steps: int, quiet_seconds: float) -> None:
        self.labels = labels
        self.info = RankInfo()
        self.monitor = Monitor(window_steps)
        self.activity = Activity(quiet_seconds)
        self.spikes, self.recent, self.work = SpikeCounts(bool(labels.device)), Recent(), Work()
        self.steps = self.incomplete_steps = 0
        self.bucket_counts = [0] * (len(DURATION_BUCKETS) + 1)
        self.duration_ns = 0
        self.phase_ns = dict.fromkeys(PHASES if labels.device else (), 0)
        self.sums: Counter[str] = Counter()  # of those in SUMMED that have been known
        self.memory: dict[str, int] = {}
        self._memory_at = 0.0
        self.last = Step()
        self.last_end = self._last_set = 0.0
        self.last_damage: float | None = None
        self.has_live_steps = False
        self._before_restart = 0, 0  # how many steps there had been, and the size of the last
        self.programs: deque[tuple[bool, int]] = deque(maxlen=LEAST_STEPS)

    @property
    def peers(self) -> str:
        """Ranks of a run with the same value do the same work. A long window says its stage only at its end."""
        if self.info.stage:
            return f"stage {self.info.stage}"
        if any(in_pipeline for in_pipeline, _ in self.programs):
            return f"{median_low(kernels for _, kernels in self.programs)} kernels"
        return "all" if self.programs else ""

    def learn(self, info: RankInfo) -> None:
        """A new window says nothing of its rank until it stops, so what its predecessor said stands."""
        self.info = RankInfo(*(new or old for new, old in zip(info, self.info, strict=True)))

    def learn_memory(self, by_kind: dict[str, int], written_at: float) -> None:
        """Old captures are read in any order, so the one that was written last stands."""
        if by_kind and written_at >= self._memory_at:
            self.memory, self._memory_at = by_kind, written_at

    def restart(self) -> None:
        """Another process takes the series over."""
        self.monitor.detector.restart()
        self.activity.restart()
        self._before_restart = self.steps, _size(self.last)

    def new_spikes(self, step: Step) -> list[Spike]:
        """Ask right after counting the step."""
        return self.monitor.spikes_added_by(step)

    def count(self, finished: Finished, arrival: Arrival) -> None:
        """Everything but the phase counters."""
        step, links, _ = finished
        self.steps += 1
        self.incomplete_steps += not step.complete
        self.sums.update({name: value for name in SUMMED if (value := getattr(step, name)) is not None})
        if step.duration_ns is not None:
            self.bucket_counts[bisect_left(DURATION_BUCKETS, step.duration_ns / SECOND)] += 1
            self.duration_ns += step.duration_ns
        if links and step.kernels is not None:
            self.work.add(links)
        end = arrival.written_at if step.start_ns is None else (step.start_ns + (step.duration_ns or 0)) / SECOND
        if end < self.last_end and arrival.is_old:
            return
        if end >= self.last_end or arrival.now > self._last_set + OVERTAKING_SECONDS:
            self.last, self.last_end, self._last_set = step, end, arrival.now
        if step.phases():
            self.programs.append((bool(step.bubble_ns), step.kernels or 0))
        # The second step shows whether it is still the same job: the first also sets things up.
        steps, size = self._before_restart
        if size and self.steps == steps + 2 and abs(_size(step) - size) > OTHER_JOB_SHARE * size:
            self.monitor.forget_normal()
        self.recent.add(figures_of(step), arrival.now)
        verdict, spike = self.monitor.add(finished, end, arrival.level)
        if arrival.is_old:
            self.monitor.window.keep_links_of(OLD_LINKED_STEPS)
        self.has_live_steps |= not arrival.is_old
        if verdict.normal and not arrival.is_old:
            self.spikes.add(step.step or 0, spike, arrival.now)
            self.spikes.regressions += verdict.regressed
