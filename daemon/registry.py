"""All series, and which process each belongs to."""

import os
import threading
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import count
from pathlib import Path

from ..exporters.labels import Labels
from ..exporters.metrics import DaemonFigures
from ..exporters.series import Series
from .config import Config

RECENT_SECONDS = 10  # a job takes longer than this to restart


@dataclass(eq=False)
class Writer:
    """The process behind a capture."""

    pid: int | None
    is_local: bool  # it was seen running here, so its absence means that it has ended
    is_recording: bool = True
    wrote_at: float = field(default_factory=time.time)

    @classmethod
    def of(cls, pid: int | None, folder: Path) -> "Writer":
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
    """Whoever changes or reads a series from another thread holds `lock`."""

    def __init__(self, config: Config) -> None:
        self.lock = threading.Lock()
        self.series: dict[Labels, Series] = {}
        self.figures = DaemonFigures(version("stepwatch"))
        self._config = config
        self._writers: dict[Labels, Writer] = {}
        self._touched: dict[Labels, float] = {}
        self._by_process: dict[tuple[Labels, int | None], Labels] = {}

    def claim(self, wanted: Labels, writer: Writer) -> Series:
        """The series that this process had, or else the first that no live process has."""
        labels = self._by_process.get((wanted, writer.pid))
        if labels is None or writer.pid is None:
            suffixed = (wanted._replace(worker=f"{wanted.worker}-{n}") if n > 1 else wanted for n in count(1))
            labels = next(each for each in suffixed if each not in self._writers or not self._writers[each].is_live())
            self._release(labels)
            self._by_process[wanted, writer.pid] = labels
        previous, self._writers[labels] = self._writers.get(labels), writer
        with self.lock:
            if labels not in self.series:
                self.series[labels] = Series(labels, self._config.window_steps, self._config.quiet_seconds)
            if previous and previous.pid != writer.pid:
                self.series[labels].restart()
            if previous is not writer:
                self.series[labels].activity.begin_window(writer.is_local or None)
        self.touch(self.series[labels])
        return self.series[labels]

    def touch(self, series: Series) -> None:
        self._touched[series.labels] = time.monotonic()

    def drop_if_unused(self, series: Series, writer: Writer) -> None:
        if not series.steps and self._writers.get(series.labels) is writer:
            self._drop(series.labels)

    def keep_house(self) -> None:
        """Notices the processes that have ended, and forgets the runs that have long been silent."""
        for labels, writer in self._writers.items():
            if (activity := self.series[labels].activity).is_running:
                activity.is_running = writer.is_live()
        cutoff = time.monotonic() - self._config.forget_seconds
        for labels in [labels for labels, touched in self._touched.items() if touched < cutoff]:
            self._drop(labels)

    def _release(self, labels: Labels) -> None:
        if labels in self._writers:
            self._by_process = {key: own for key, own in self._by_process.items() if own != labels}

    def _drop(self, labels: Labels) -> None:
        self._release(labels)
        with self.lock:
            for table in (self.series, self._writers, self._touched):
                table.pop(labels, None)
