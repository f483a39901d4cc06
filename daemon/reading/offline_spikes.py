"""Judges finished captures' steps as the daemon would have, had it seen them live."""

import time

from ...exporters.series.labels import Labels
from ...exporters.series.series import Arrival, Series
from ...stream.results import Finished
from ...stream.spikes.monitor import Spike
from ...stream.spikes.onset import LOOKBACK
from .reader import Reading
from .updates import CaptureUpdate


def arrival_of(reading: Reading | CaptureUpdate, finished: Finished, is_old: bool) -> Arrival:
    return Arrival(time.time(), reading.modified_at, is_old, reading.level(finished.step.device))


class SpikeFinder:
    """Give it the captures in window order, and only the steps that count."""

    def __init__(self) -> None:
        self.series: dict[Labels, Series] = {}
        self._pids: dict[Labels, int | None] = {}

    def series_of(self, reading: Reading | CaptureUpdate, device: int | None) -> Series:
        # Without a device, only the process tells two ranks of one host apart.
        labels = reading.labels(device)
        key = labels if labels.device else labels._replace(device=f"pid {reading.pid}")
        if (series := self.series.get(key)) is None:
            series = self.series[key] = Series(labels, LOOKBACK, quiet_seconds=0)
        if self._pids.setdefault(key, reading.pid) != reading.pid:
            self._pids[key] = reading.pid
            series.restart()
        series.learn(reading.rank_info)
        return series

    def judge(self, reading: Reading | CaptureUpdate, finished: Finished) -> list[Spike]:
        """Returns the regression that this step reveals and the step's own spike, as far as there are any."""
        series = self.series_of(reading, finished.step.device)
        series.count(finished, arrival_of(reading, finished, is_old=False))
        # Links are large, and no one looks back at them here.
        series.monitor.spikes.clear()
        series.monitor.window.keep_links_of(1)
        return series.new_spikes(finished.step)
