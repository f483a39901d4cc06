"""A capture's life in the daemon.

It goes from waiting to open to finalizing, and closes as finished, incomplete or failed. Growth then makes it wait
again, to be read from the start.
"""

import logging
import time
from collections.abc import Iterator
from enum import StrEnum
from math import inf

from ..exporters.views import View
from ..stream.columns import SECOND
from ..stream.delayed import DUE_SECONDS
from .config import Config
from .counting import Counting
from .discovery import Source
from .finalize import finalize
from .naming import named, window_order
from .reading import Reading
from .registry import Registry
from .tail import Rewritten, Signature, survey
from .text import describe, text_of

log = logging.getLogger(__name__)

TICK_SECONDS = 0.16  # two of them pass SIBLING_SECONDS
SETTLE_SECONDS = 0.5  # dictionary lines can follow the end markers
WEAK_SETTLE_SECONDS = 2.0  # without profiler_info, nothing says that op_range has been flushed
COPY_SECONDS = 30  # an ended capture without its first files is probably being copied
PROBLEMS_SHOWN = 10
RECHECK_SECONDS = 60
CHECK_SHARE = 0.01  # of one core, for each closed capture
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
    def __init__(self, source: Source, config: Config, registry: Registry, is_old: bool) -> None:
        self.source = source
        self.named = named(source, config.run_of(source.folder))
        self.order = window_order(source)
        self.follows_open_window = False  # of the same process, whose steps should be counted first
        self.state = State.WAITING
        self.is_gone = False
        self.due = self.caught_up_at = time.monotonic()
        self._config, self._registry = config, registry
        self._signature = survey(self.source)
        self.counting = Counting(registry, self._signature.bytes * is_old)
        self.oldest_ns, self.modified_ns = self._signature.oldest_ns, 0
        self._grew_at = self._opened_at = _monotonic(self._signature.changed_ns)
        self._reading: Reading | None = None
        self._polled_at = 0.0
        self._summary: View = {"steps": 0, "notes": [], "problems": [], "output": None}

    @property
    def is_recent(self) -> bool:
        return self.idle_seconds < self._config.forget_seconds

    def view(self) -> View:
        where = {"name": text_of(self.source.name), "path": text_of(self.source.folder)}
        return where | {"state": self.state.value, "idle_seconds": self.idle_seconds} | self._summary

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
        if state != State.WAITING:
            self.counting.end_reading()
        self._reading, self.state = None, state
        self.due = time.monotonic() + (0 if state == State.WAITING else self._recheck_seconds())

    def check(self) -> None:
        """Looks whether a capture that is closed has grown, or has been deleted."""
        began, signature = time.monotonic(), survey(self.source, self._signature)
        # A long capture has tens of thousands of files.
        self.due = began + max(self._recheck_seconds(), (time.monotonic() - began) / CHECK_SHARE)
        self.is_gone = not self.source.exists()
        if signature.exceeds(self._signature):
            self._signature = signature
            self._grew_at, self.caught_up_at = _monotonic(self._signature.changed_ns), time.monotonic()
            self.close(State.WAITING)

    def turn(self) -> Iterator[None]:
        """Does what is due, yielding between batches."""
        try:
            yield from self._follow(self._reading or self._open())
        except Exception as error:
            log.error("%s: %s", self.source.folder, describe(error), exc_info=not isinstance(error, OSError))
            self._registry.figures.failures += 1
            self._summary = self._summary | {"problems": [text_of(describe(error))]}
            self._signature = Signature() if isinstance(error, OSError) else survey(self.source, self._signature)
            self.close(State.FAILED)

    def _recheck_seconds(self) -> float:
        # File events do not report appends, and a job that was taken for killed may only be silent.
        watched_closely = RECHECK_SECONDS if self.state == State.FINISHED else self._config.forget_seconds
        return SETTLE_SECONDS if self.idle_seconds < watched_closely and self.state != State.FAILED else RECHECK_SECONDS

    def _open(self) -> Reading:
        self._reading = Reading(self.source, self._config, self._config.state_folder, keep_links=True)
        self.state = State.OPEN
        self._opened_at = self.caught_up_at = time.monotonic()
        self.counting.begin_reading()
        return self._reading

    def _follow(self, reading: Reading) -> Iterator[None]:
        began, before = time.monotonic(), reading.bytes_read
        self.due = began + TICK_SECONDS
        # What waits for other files has given up after two such times, and then only new bytes change anything.
        live = began - max(self._grew_at, self._opened_at) < 3 * DUE_SECONDS or began - self._polled_at > DUE_SECONDS
        live &= not (self.follows_open_window and self.source.prof)
        self._polled_at = began if live else self._polled_at
        try:
            yield from self.counting.count(reading, reading.read(live))
            if reading.bytes_read > before:
                self._grew_at = began if before else _monotonic(reading.tail.changed_ns)
            self.caught_up_at, self.modified_ns = began, reading.tail.modified_ns
            self._summarize(reading, reading.notes(final=False))
            if self._is_over(reading):
                self._signature, before = survey(self.source, self._signature), reading.bytes_read
                yield from self.counting.count(reading, reading.read(live=False, sweep=True))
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
        if idle < SETTLE_SECONDS or self.follows_open_window:
            return False
        if engine.imports.holds_steps:
            # Tables and databases have no end mark, and a cut trace may only have paused.
            is_still = idle >= WEAK_SETTLE_SECONDS and engine.imports.is_whole and reading.has_ended()
            return is_still or idle >= self._config.quiet_seconds or not self.source.folder.is_dir()
        if engine.prof and not engine.prof.host_control.clock and self.source.folder.is_dir():
            return idle >= min(self._config.quiet_seconds, COPY_SECONDS if engine.ended else inf)
        if engine.ended and (engine.framework.info or self.source.prof == self.source.folder):
            return True
        if idle >= self._config.quiet_seconds or not self.source.folder.is_dir():
            return True
        return idle >= WEAK_SETTLE_SECONDS and reading.has_ended()

    def _summarize(self, reading: Reading, notes: list[str]) -> None:
        problems = [text_of(str(problem)) for problem in reading.engine.store.problems.listed()[:PROBLEMS_SHOWN]]
        self._summary = self._summary | {"steps": reading.engine.step_count, "notes": notes, "problems": problems}

    def _read_again(self, why: str) -> None:
        log.info("%s: reading it again, as %s", self.source.folder, why)
        self.close(State.WAITING)

    def _finish(self, reading: Reading) -> Iterator[None]:
        if not reading.engine.stale or not self.source.folder.is_dir():
            yield from self.counting.count(reading, reading.finish())
        if reading.engine.stale and self.source.folder.is_dir():
            # A reading that has every byte before it decides anything cannot be overtaken.
            reading.close()
            reading = self._open()
            yield from self.counting.count(reading, reading.read_once())
            yield from self.counting.count(reading, reading.finish())
        self.state, manifest = State.FINALIZING, reading.manifest()
        self._summarize(reading, manifest.notes)
        for note in manifest.notes:
            self.counting.warn_once(reading, note)
        if manifest.has_content:
            folder = yield from finalize(reading, manifest, self._config.output_folder)
            self._summary = self._summary | {"output": text_of(folder)}
            how = "finalized" if manifest.ended else "went quiet, and was finalized as incomplete"
            log.info("%s: %s, with %d steps, in %s", self.source.folder, how, manifest.counts["steps"], folder)
        self.close(State.FINISHED if manifest.ended else State.INCOMPLETE)
