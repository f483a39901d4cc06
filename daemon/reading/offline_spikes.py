"""Judges finished captures' steps as the daemon would have, had it seen them live."""

import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ...exporters.series.labels import Labels
from ...exporters.series.series import Arrival, Series
from ...stream.columns.rows import SECOND
from ...stream.results import Finished
from ...stream.spikes.monitor import Spike
from ..discovery.paths import head_of
from .reader import Reading

_LEVEL = re.compile(rb'"prof(?:L|_l)evel"\s*:\s*"l([0-9])"')


def level_of(reading: Reading, device: int | None) -> int:
    """The profiler's. An export does not state it, but its kernels have types from Level1 on."""
    with suppress(OSError):
        if reading.source.prof and (stated := _stated_level(reading.source.prof)) is not None:
            return stated
    return int(device is not None and reading.engine.store.devices[device].detailed)


@lru_cache(1024)
def _stated_level(prof: Path) -> int | None:
    """CANN writes this file before any record."""
    match = _LEVEL.search(head_of(prof / "host/sample.json", 1 << 16))
    return int(match[1]) if match else None


def arrival_of(reading: Reading, finished: Finished, is_old: bool) -> Arrival:
    return Arrival(time.time(), reading.tail.modified_ns / SECOND, is_old, level_of(reading, finished.step.device))


class SpikeFinder:
    """Give it the captures in window order, and only the steps that count."""

    def __init__(self) -> None:
        self.series: dict[Labels, Series] = {}
        self._pids: dict[Labels, int | None] = {}

    def series_of(self, reading: Reading, device: int | None) -> Series:
        # Without a device, only the process tells two ranks of one host apart.
        labels = reading.labels(device)
        key = labels if labels.device else labels._replace(device=f"pid {reading.pid}")
        if (series := self.series.get(key)) is None:
            series = self.series[key] = Series(labels, 1, reading.config.quiet_seconds)
        if self._pids.setdefault(key, reading.pid) != reading.pid:
            self._pids[key] = reading.pid
            series.restart()
        series.learn(reading.rank_info)
        return series

    def judge(self, reading: Reading, finished: Finished) -> Spike | None:
        series = self.series_of(reading, finished.step.device)
        series.count(finished, arrival_of(reading, finished, is_old=False))
        spike = series.spike_in(finished.step)
        series.monitor.spikes.clear()  # each holds its steps' links
        return spike
