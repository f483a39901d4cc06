"""A capture's life in the daemon.

waiting ─▶ open ─▶ finalizing ─▶ finished, incomplete or failed
            ▲─────── growth, which reads it again from the start ──┘
"""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum

from ..exporters.series import Labels, RankInfo, Series
from ..stream.columns import SECOND
from ..stream.delayed import DUE_SECONDS
from ..stream.engine import Progress
from ..stream.results import Tally
from .config import Config
from .discovery import Source
from .finalize import finalize
from .ledger import Ledger
from .reading import Reading
from .registry import Registry, Writer
from .tail import Rewritten, Signature, survey
from .text import describe

log = logging.getLogger(__name__)

TICK_SECONDS = 0.16  # two of them pass SIBLING_SECONDS
SETTLE_SECONDS = 0.5  # dictionary lines can follow the end markers
WEAK_SETTLE_SECONDS = 2.0  # without profiler_info, nothing says that op_range has been flushed
RECHECK_SECONDS = 60
REREAD_SECONDS_PER_BYTE = 20 / 50e6  # reading again may take a twentieth of the time


class State(StrEnum):
    WAITING = "waiting"
    OPEN = "open"
    FINALIZING = "finalizing"
    FINISHED = "finished"
    INCOMPLETE = "incomplete"
    FAILED = "failed"


def _monotonic(file_time_ns: int) -> float:
    return time.monotonic() - (max(0, time.time() - file_time_ns / SECOND) if file_time_ns else 0)


class Capture:
    def __init__(self, source: Source, config: Config, registry: Registry) -> None:
        self.source = source
        self.state = State.WAITING
        self.is_gone = False
        self.due = self.caught_up_at = time.monotonic()
        self._config, self._registry = config, registry
        self._ledger = Ledger()
        self._signature = self._survey()
        self._grew_at = self._opened_at = _monotonic(self._signature.changed_ns)
        self._reading: Reading | None = None
        self._writer: Writer | None = None
        self._series: dict[int | None, Series] = {}
        self._records: Counter[str] = Counter()
        self._bytes = 0
        self._polled_at = 0.0

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._grew_at

    def move_to(self, source: Source) -> None:
        """More of the capture has appeared, such as its PROF folder."""
        self.source = source
        self.close(State.WAITING)

    def close(self, state: State) -> None:
        if self._reading:
            self._reading.close()
        if self._writer and state != State.WAITING:
            self._writer.is_recording = False
        self._reading, self.state = None, state
        self.due = time.monotonic() + (0 if state == State.WAITING else self._recheck_seconds())

    def check(self) -> None:
        """Looks whether a capture that is closed has grown, or has been deleted."""
        self.due, self.is_gone = time.monotonic() + self._recheck_seconds(), not self.source.folder.is_dir()
        if (signature := self._survey()).exceeds(self._signature):
            self._signature = signature
            self._grew_at = _monotonic(self._signature.changed_ns)
            self.close(State.WAITING)

    def turn(self) -> Iterator[None]:
        """Does what is due, yielding between batches."""
        try:
            yield from self._follow(self._reading or self._open())
        except Exception as error:
            log.error("%s: %s", self.source.folder, describe(error), exc_info=not isinstance(error, OSError))
            self._registry.figures.failures += 1
            self._signature = Signature() if isinstance(error, OSError) else self._survey()
            self.close(State.FAILED)

    def _survey(self) -> Signature:
        return survey(self.source)

    def _recheck_seconds(self) -> float:
        # File events do not report appends, and a job that was taken for killed may only be silent.
        watched_closely = RECHECK_SECONDS if self.state == State.FINISHED else self._config.forget_seconds
        return SETTLE_SECONDS if self.idle_seconds < watched_closely and self.state != State.FAILED else RECHECK_SECONDS

    def _open(self) -> Reading:
        self._reading = Reading(self.source, self._config, self._config.state_folder, keep_links=True)
        self.state, self._records, self._bytes = State.OPEN, Counter(), 0
        self._opened_at = self.caught_up_at = time.monotonic()
        self._ledger.begin_reading()
        return self._reading

    def _follow(self, reading: Reading) -> Iterator[None]:
        began, before = time.monotonic(), reading.bytes_read
        self.due = began + TICK_SECONDS
        # What waits for other files has given up after two such times, and then only new bytes change anything.
        live = began - max(self._grew_at, self._opened_at) < 3 * DUE_SECONDS or began - self._polled_at > DUE_SECONDS
        self._polled_at = began if live else self._polled_at
        try:
            yield from self._count(reading, reading.read(live))
            if reading.bytes_read > before:
                self._grew_at = began if before else _monotonic(reading.tail.changed_ns)
            self.caught_up_at = began
            if self._is_over(reading):
                self._signature, before = self._survey(), reading.bytes_read
                yield from self._count(reading, reading.read(live=False, sweep=True))
                if reading.bytes_read == before:
                    yield from self._finish(reading)
                else:
                    self._grew_at = time.monotonic()
            elif reading.engine.stale and began - self._opened_at > reading.bytes_read * REREAD_SECONDS_PER_BYTE:
                self._read_again("some of its data came late")
        except Rewritten as error:
            yield from self._finish(reading)
            self._grew_at = time.monotonic()
            self._read_again(f"{error} was rewritten")

    def _is_over(self, reading: Reading) -> bool:
        engine, idle = reading.engine, self.idle_seconds
        if idle < SETTLE_SECONDS:
            return False
        if engine.ended and (engine.framework.info or self.source.prof == self.source.folder):
            return True
        if idle >= self._config.quiet_seconds or not self.source.folder.is_dir():
            return True
        return idle >= WEAK_SETTLE_SECONDS and reading.has_ended()

    def _read_again(self, why: str) -> None:
        log.info("%s: reading it again, as %s", self.source.folder, why)
        self.close(State.WAITING)

    def _finish(self, reading: Reading) -> Iterator[None]:
        if not reading.engine.stale or not self.source.folder.is_dir():
            yield from self._count(reading, reading.engine.finish())
        if reading.engine.stale and self.source.folder.is_dir():
            # A reading that has every byte before it decides anything cannot be overtaken.
            reading.close()
            reading = self._open()
            yield from self._count(reading, reading.read_once())
            yield from self._count(reading, reading.engine.finish())
        self.state, manifest = State.FINALIZING, reading.manifest()
        for note in set(manifest.notes) - self._ledger.logged:
            log.warning("%s: %s", self.source.folder, note)
        self._ledger.logged |= set(manifest.notes)
        if manifest.has_content:
            folder = yield from finalize(reading, manifest, self._config.output_folder)
            how = "finalized" if manifest.ended else "went quiet, and was finalized as incomplete"
            log.info("%s: %s, with %d steps, in %s", self.source.folder, how, manifest.counts["steps"], folder)
        self.close(State.FINISHED if manifest.ended else State.INCOMPLETE)

    def _count(self, reading: Reading, progress: Progress) -> Iterator[None]:
        registry, is_identified = self._registry, False
        for found in progress:
            if found is None:
                self._count_input(reading)
                yield
                continue
            if not is_identified:
                is_identified = True
                self._identify(reading)
            series = self._series_of(reading, found.device if isinstance(found, Tally) else found.step.device)
            with registry.lock:
                if isinstance(found, Tally):
                    self._ledger.count_tally(series, found)
                else:
                    self._ledger.count_step(series, found, reading.tail.modified_ns / SECOND)
        self._identify(reading)
        self._count_input(reading)
        self._report_problems(reading)
        self._describe_series(reading)

    def _identify(self, reading: Reading) -> None:
        """A job that is run again may put a new capture at the same path."""
        heads = reading.tail.identifying_heads()
        if any(self._ledger.heads.get(name, head) != head for name, head in heads.items()):
            self._ledger, self._writer, self._series = Ledger(), None, {}
        self._ledger.heads |= heads

    def _count_input(self, reading: Reading) -> None:
        self._registry.figures.bytes_read += reading.bytes_read - self._bytes
        self._bytes = reading.bytes_read

    def _report_problems(self, reading: Reading) -> None:
        store, ledger, figures = reading.engine.store, self._ledger, self._registry.figures
        new_errors = store.problems.by_format - ledger.decode_errors
        with self._registry.lock:
            figures.records.update(store.records - self._records)
            figures.decode_errors.update(new_errors)
        self._records = store.records.copy()
        ledger.decode_errors.update(new_errors)
        for problem in store.problems.listed() if new_errors else ():
            if (problem.file, problem.damage) not in ledger.logged:
                ledger.logged.add((problem.file, problem.damage))
                log.warning("%s/%s", self.source.folder, problem)

    def _describe_series(self, reading: Reading) -> None:
        """Makes the series appear at zero, as soon as their labels are known."""
        if self.source.prof and reading.engine.host_info is None:
            return
        devices = reading.engine.devices
        if None not in devices and self._writer and (placeholder := self._series.pop(None, None)):
            self._registry.drop_if_unused(placeholder, self._writer)
        learnt = reading.rank, reading.stage, reading.framework, reading.framework_version
        for device in devices:
            self._series_of(reading, device).learn(RankInfo(*("" if each is None else str(each) for each in learnt)))
        if self._writer:
            self._writer.wrote_at = self._grew_at
            self._writer.is_recording = not reading.engine.ended

    def _series_of(self, reading: Reading, device: int | None) -> Series:
        if self._writer is None or self._writer.pid != reading.pid:
            self._writer = Writer.of(reading.pid, self.source.folder)
        series = self._series.get(device)
        if series is None or self._registry.series.get(series.labels) is not series:
            labels = Labels(reading.named.run, reading.worker or "", "" if device is None else str(device))
            series = self._series[device] = self._registry.claim(labels, self._writer)
        self._registry.touch(series)
        return series
