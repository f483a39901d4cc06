"""All series, and which process each belongs to."""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from ...exporters.prometheus.metrics import DaemonFigures
from ...exporters.series.labels import Labels
from ...exporters.series.saved import SavedSeries
from ...exporters.series.series import Series
from ..config import Config
from ..history.live import LiveHistory
from ..version import VERSION
from .state_db import Owned, SavedCapture, StateFile

log = logging.getLogger(__name__)

RECENT_SECONDS = 10  # a job takes longer than this to restart


@dataclass(eq=False)
class JobProcess:
    """The process behind a capture."""

    pid: int | None
    is_local: bool  # it was seen running here, so its absence means that it has ended
    is_recording: bool = True
    wrote_at: float = field(default_factory=time.time)

    @classmethod
    def of(cls, pid: int | None, folder: Path) -> "JobProcess":
        """The pid may be another host's or a container's, and so belong to something else here."""
        try:
            is_local = os.stat(f"/proc/{pid}").st_uid == folder.stat().st_uid and _is_running(pid)
        except OSError:
            is_local = False
        return cls(pid, is_local)

    def is_live(self) -> bool:
        if self.is_local:
            return _is_running(self.pid)
        return self.is_recording and time.time() - self.wrote_at < RECENT_SECONDS


def _is_running(pid: int | None) -> bool:
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # a zombie and a kernel thread have none
    except OSError:
        return False


class Registry:
    """Whoever changes or reads a series or a ledger holds `lock`, so that `save` never sees one without the other."""

    def __init__(self, config: Config, state: StateFile) -> None:
        self.lock = threading.RLock()
        self.series: dict[Labels, Series] = {}
        self.figures = DaemonFigures(VERSION)
        self.config, self.state = config, state
        self.history = LiveHistory(config) if config.history else None
        self._writers: dict[Labels, JobProcess] = {}
        self._touched: dict[Labels, float] = {}
        self._by_process: dict[tuple[Labels, int | None], Labels] = {}
        self._process_of: dict[Labels, tuple[Labels, int | None]] = {}  # its inverse
        self._changed: set[Labels] = set()
        self._changed_captures: dict[Path, Callable[[], SavedCapture] | None] = {}
        for owned in state.take_series():
            labels = owned.series.labels
            self.series[labels] = Series(labels, config.window_steps, config.quiet_seconds)
            owned.series.restore(self.series[labels])
            self._writers[labels] = JobProcess(owned.pid, is_local=False, is_recording=False)
            self._touched[labels] = time.monotonic() - max(0, time.time() - owned.touched_at)
            self._assign(labels, owned.wanted, owned.pid)

    def changed(self, series: Series) -> None:
        self._changed.add(series.labels)

    def capture_changed(self, key: Path, saved: Callable[[], SavedCapture] | None) -> None:
        """None says that it is gone."""
        with self.lock:
            if saved is None and self._changed_captures.get(key):
                self.save()
            self._changed_captures[key] = saved

    def save(self) -> None:
        """A scrape does this first, so that no counter is seen to go back after a kill."""
        with self.lock:
            if not (self._changed or self._changed_captures):
                return
            series = {labels: self._owned(labels) for labels in self._changed}
            try:
                if self.history:
                    self.history.queue_steps()
                self.state.save(series, {key: saved and saved() for key, saved in self._changed_captures.items()})
            except sqlite3.Error as error:
                if not self.figures.state_is_unsaved:
                    log.error("the state cannot be saved, so a restart would count some steps again: %s", error)
                self.figures.state_is_unsaved = True
                return
            self.figures.state_is_unsaved = False
            self._changed, self._changed_captures = set(), {}

    def close(self) -> None:
        self.save()
        if self.history:
            self.history.close()

    def _owned(self, labels: Labels) -> Owned | None:
        if labels not in self.series:
            return None
        touched_at = time.time() - (time.monotonic() - self._touched.get(labels, time.monotonic()))
        wanted, _ = self._process_of.get(labels, (labels, None))
        return Owned(SavedSeries.of(self.series[labels]), wanted, self._writers[labels].pid, touched_at)

    def claim(self, wanted: Labels, writer: JobProcess) -> Series:
        """The series that this process had, or else the first that no live process has."""
        with self.lock:
            labels = self._by_process.get((wanted, writer.pid))
            if labels is None or writer.pid is None:
                suffixed = (wanted._replace(worker=f"{wanted.worker}-{n}") if n > 1 else wanted for n in count(1))
                labels = next(
                    each for each in suffixed if not (each in self._writers and self._writers[each].is_live())
                )
                self._assign(labels, wanted, writer.pid)
            previous, self._writers[labels] = self._writers.get(labels), writer
            if labels not in self.series:
                self.series[labels] = Series(labels, self.config.window_steps, self.config.quiet_seconds)
            series = self.series[labels]
            if previous and previous.pid != writer.pid:
                series.restart()
            if previous is not writer:
                series.activity.begin_window(writer.is_local or None)
            self._changed.add(labels)
            self.touch(series)
            return series

    def touch(self, series: Series) -> None:
        self._touched[series.labels] = time.monotonic()

    def drop_if_unused(self, series: Series, writer: JobProcess) -> None:
        if not series.steps and self._writers.get(series.labels) is writer:
            self._drop(series.labels)

    def keep_house(self) -> None:
        """Notices the processes that have ended, and forgets the runs that have long been silent. Tends the history."""
        for labels, writer in self._writers.items():
            if (activity := self.series[labels].activity).is_running:
                activity.is_running = writer.is_live()
        cutoff = time.monotonic() - self.config.forget_seconds
        for labels in [labels for labels, touched in self._touched.items() if touched < cutoff]:
            self._drop(labels)
        if self.history:
            self.history.config = self.config  # a reload may have changed the disk's floor
            self.history.keep_house()

    def _assign(self, labels: Labels, wanted: Labels, pid: int | None) -> None:
        self._release(labels)
        self._by_process[wanted, pid], self._process_of[labels] = labels, (wanted, pid)

    def _release(self, labels: Labels) -> None:
        if (process := self._process_of.pop(labels, None)) and self._by_process.get(process) == labels:
            del self._by_process[process]

    def _drop(self, labels: Labels) -> None:
        with self.lock:
            self._release(labels)
            self._changed.add(labels)
            for table in (self.series, self._writers, self._touched):
                table.pop(labels, None)
