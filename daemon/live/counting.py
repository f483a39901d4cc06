"""Carries what a capture's readings find into the series, the history, the daemon's own figures and the log."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ...exporters.series.series import Series
from ...stream.columns.rows import NO_TIME
from ...stream.results import Finished, Tally
from ...stream.store.problems import Damage
from ..reading.offline_spikes import arrival_of
from ..reading.updates import CaptureUpdate
from ..system.safe_text import text_of
from .counted_steps import Ledger
from .series_registry import JobProcess, Registry

log = logging.getLogger(__name__)


class Counting:
    """`old_bytes` were on disk when the daemon started. Their steps count, but fire nothing."""

    def __init__(
        self, registry: Registry, old_bytes: int, ledger: Ledger | None, on_change: Callable[[], None]
    ) -> None:
        self.ledger, self.on_change = ledger or Ledger(), on_change
        self._registry = registry
        self._old_bytes, self._old_until = old_bytes, NO_TIME
        self._is_first_pass = True
        self._writer: JobProcess | None = None
        self._series: dict[int | None, Series] = {}
        self._records: Counter[str] = Counter()
        self._bytes = 0

    @property
    def is_old(self) -> bool:
        """Nothing has been read so far that is newer than the daemon."""
        return bool(self._old_bytes) and (self._is_first_pass or self._bytes <= self._old_bytes)

    def begin_reading(self) -> None:
        self._records, self._bytes = Counter(), 0
        self.ledger.begin_reading()

    def end_reading(self) -> None:
        self._series = {}  # so that a series that is forgotten is freed
        if self._writer:
            self._writer.is_recording = False

    def count(self, update: CaptureUpdate) -> None:
        self._count_bytes(update)
        if update.results:
            self._describe_series(update)
        for found in update.results:
            series = self._series_of(update, found.device if isinstance(found, Tally) else found.step.device)
            with self._registry.lock:
                if isinstance(found, Tally):
                    self.ledger.count_tally(series, found)
                else:
                    self._count_step(update, series, found)
                self._registry.changed(series)
                self.on_change()
        if update.is_caught_up:
            self._describe_series(update)
            self._report_problems(update)
            self._is_first_pass = False

    def warn_once(self, folder: Path, note: str) -> None:
        if note not in self.ledger.logged:
            with self._registry.lock:
                self.ledger.logged.add(note)
            log.warning("%s: %s", folder, note)

    def _count_step(self, update: CaptureUpdate, series: Series, finished: Finished) -> None:
        is_old = self.is_old or bool(finished.links and finished.links.start < self._old_until)
        arrival = arrival_of(update, finished, is_old)
        if self.ledger.count_step(series, finished, arrival) and (history := self._registry.history):
            history.add_step(update, series, finished, is_old)

    def _count_bytes(self, update: CaptureUpdate) -> None:
        self._registry.figures.bytes_read += update.bytes_read - self._bytes
        self._bytes = update.bytes_read
        if self.is_old or (self._old_bytes and self._old_until == NO_TIME and update.had_op_range_at_first):
            self._old_until = max(self._old_until, update.host_end_ns)

    def _report_problems(self, update: CaptureUpdate) -> None:
        ledger, figures = self.ledger, self._registry.figures
        new_errors = Counter(update.decode_errors) - Counter(ledger.decode_errors)
        new_skips = Counter(update.skipped_bytes) - Counter(ledger.skipped_bytes)
        with self._registry.lock:
            figures.records.update(Counter(update.records) - self._records)
            figures.decode_errors.update(new_errors)
            figures.skipped_bytes.update(new_skips)
            ledger.decode_errors = new_errors + Counter(ledger.decode_errors)
            ledger.skipped_bytes = new_skips + Counter(ledger.skipped_bytes)
        self._records = Counter(update.records)
        for problem in update.problems if new_errors else ():
            if (kind := f"{text_of(problem.file)}: {problem.damage}") not in ledger.logged:
                with self._registry.lock:
                    ledger.logged.add(kind)
                log.warning("%s/%s", update.source.folder, problem)
                # Every killed job leaves a torn tail, and has its own alert.
                if not self.is_old and problem.damage != Damage.TORN_TAIL:
                    for series in list(self._series.values()) or [self._series_of(update, None)]:
                        series.last_damage = time.time()

    def _describe_series(self, update: CaptureUpdate) -> None:
        """Makes the series appear at zero, as soon as their labels are known."""
        if not (devices := update.devices):
            return
        if None not in devices and self._writer and (placeholder := self._series.pop(None, None)):
            self._registry.drop_if_unused(placeholder, self._writer)
        wrote_at, is_recording = update.changed_at, not update.has_ended
        # A job may well end during a window's warm-up, when its folder is there but empty.
        in_window = is_recording and any(update.records.values())
        for device, series in [(device, self._series_of(update, device)) for device in devices]:
            with self._registry.lock:
                series.learn_memory(update.memory[device], update.modified_at)
                if wrote_at > series.activity.last or not is_recording:
                    self._registry.changed(series)
                series.learn(update.rank_info)
                series.activity.saw(wrote_at, in_window)
                # A job that hung before the daemon started is still worth an alert.
                series.activity.was_live |= not self.is_old or bool(
                    in_window and self._writer and self._writer.is_local
                )
        if self._writer:
            self._writer.wrote_at, self._writer.is_recording = wrote_at, is_recording

    def _series_of(self, update: CaptureUpdate, device: int | None) -> Series:
        if self._writer is None or self._writer.pid != update.pid:
            self._writer = JobProcess.of(update.pid, update.source.folder)
        series = self._series.get(device)
        if series is None or self._registry.series.get(series.labels) is not series:
            series = self._series[device] = self._registry.claim(update.labels(device), self._writer)
        self._registry.touch(series)
        return series
