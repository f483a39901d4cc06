"""A capture's life in the daemon.

It goes from waiting to open to finalizing, and closes as finished, incomplete, held or failed. Growth then makes it
wait again, to be read from the start.
"""

import logging
import time
import zlib
from collections.abc import Iterator
from enum import StrEnum
from functools import reduce
from math import inf
from operator import or_

import msgspec

from ...exporters.manifest import extent
from ...exporters.series.api_views import View
from ...stream.columns.rows import SECOND
from ...stream.engine import Progress
from ...stream.formats.file_format import Content
from ...stream.waiting import DUE_SECONDS
from ..config import Config
from ..discovery.names import named, window_order
from ..discovery.sources import Source
from ..reading.finalize import finalize
from ..reading.reader import Reading, shaping_settings
from ..reading.tail import Rewritten, Signature, survey
from ..system.disk import is_out_of_space
from ..system.safe_text import describe, text_of
from .counting import Counting
from .retention import Outputs
from .series_registry import Registry
from .state_db import Closed, SavedCapture

log = logging.getLogger(__name__)

TICK_SECONDS = 0.16  # two of them pass SIBLING_SECONDS
SETTLE_SECONDS = 0.5  # dictionary lines can follow the end markers
WEAK_SETTLE_SECONDS = 2.0  # without profiler_info, nothing says that op_range has been flushed
COPY_SECONDS = 30  # an ended capture without its first files is probably being copied
PROBLEMS_SHOWN = 10
RECHECK_SECONDS = 60
HELD_SECONDS = 2
CHECK_SHARE = 0.01  # of one core, for each closed capture
REREAD_SECONDS_PER_BYTE = 20 / 50e6  # reading again may take a twentieth of the time


class State(StrEnum):
    WAITING = "waiting"
    OPEN = "open"
    FINALIZING = "finalizing"
    FINISHED = "finished"
    INCOMPLETE = "incomplete"
    HELD = "held"  # its steps are counted, and its final files wait for room
    FAILED = "failed"


def stored_name(source: Source, run: str, fingerprint: str) -> str:
    """An export has no fingerprint, but its ledger knows its times."""
    return f"{run}/{fingerprint or text_of(source.name)}"


def settings_of(config: Config) -> str:
    """It changes when final files have to be written again."""
    settings = shaping_settings(config), text_of(config.output_folder)
    return f"{zlib.crc32(msgspec.json.encode(settings)):08x}"


def _monotonic(file_time_ns: int) -> float:
    return time.monotonic() - (max(0, time.time() - file_time_ns / SECOND) if file_time_ns else 0)


class Capture:
    """It stays closed if `saved` says so and it has not grown, unless the settings have changed since a restart."""

    def __init__(
        self,
        source: Source,
        registry: Registry,
        outputs: Outputs,
        is_old: bool,
        saved: SavedCapture | None,
        was_shelved: bool = False,
    ) -> None:
        self.source = source
        self.named = named(source, registry.config.run_of(source.folder))
        self.order = window_order(source)
        self.follows_open_window = False  # of the same process, whose steps should be counted first
        self.state = State.WAITING
        self.is_gone = False
        self.due = self.caught_up_at = time.monotonic()
        self._registry, self._outputs = registry, outputs
        closed = saved.closed if saved else None
        raw = (
            reduce(or_, (Content[name] for name in closed.raw_parts if name in Content.__members__), Content.NONE)
            if closed
            else Content.NONE
        )
        self._signature = survey(self.source, Signature(raw=raw))
        self.had_ended = self._signature.has_ended  # when it was found
        self.counting = Counting(
            registry, self._signature.bytes * is_old, saved.ledger if saved else None, self.note_change
        )
        self._needed_bytes = 0  # what its final files took before the room ran out
        self._name = saved.name if saved else ""
        self._settings = ""  # that it was last read with
        self.oldest_ns, self.modified_ns = self._signature.oldest_ns, 0
        self._grew_at = self._opened_at = _monotonic(self._signature.changed_ns)
        self._reading: Reading | None = None
        self._polled_at = 0.0
        self._kernels_done: dict[int, int] = {}
        self._summary: View = {"steps": 0, "notes": [], "problems": [], "output": None}
        if (
            closed
            and (was_shelved or closed.settings == settings_of(self._config))
            and not self._signature.exceeds(Signature(closed.bytes, closed.changed_ns))
        ):
            self._summary = {key: getattr(closed, key) for key in self._summary}
            self._settings, self.modified_ns = closed.settings, closed.changed_ns
            self.close(State(closed.state))

    @property
    def _config(self) -> Config:
        return self._registry.config

    @property
    def spooled_bytes(self) -> int:
        return self._reading.spool.bytes_on_disk if self._reading else 0

    def note_change(self) -> None:
        self._registry.capture_changed(self.source.key, self._saved)

    def _saved(self) -> SavedCapture:
        closed, seen = None, self._signature
        if self.state in (State.FINISHED, State.INCOMPLETE):
            parts = [str(part.name) for part in seen.raw]
            closed = msgspec.convert(
                self._summary
                | {
                    "state": self.state.value,
                    "bytes": seen.bytes,
                    "changed_ns": seen.changed_ns,
                    "raw_parts": parts,
                    "settings": self._settings,
                },
                Closed,
            )
        return SavedCapture(self.counting.ledger, self._stored_name(), closed)

    def _stored_name(self) -> str:
        if self._reading:
            self._name = stored_name(self.source, self.named.run, self._reading.tail.fingerprint())
        return self._name

    @property
    def is_recent(self) -> bool:
        return self.idle_seconds < self._config.forget_seconds

    @property
    def is_resting(self) -> bool:
        """Whether it closed so long ago that it will hardly grow again."""
        if self.state == State.FINISHED:
            return self.idle_seconds >= RECHECK_SECONDS
        return self.state == State.INCOMPLETE and not self.is_recent

    def view(self) -> View:
        where = {"name": text_of(self.source.name), "path": text_of(self.source.folder)}
        return where | {"state": self.state.value, "idle_seconds": self.idle_seconds} | self._summary

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._grew_at

    def take_over(self, earlier: "Capture") -> None:
        """It is the same capture, at another path."""
        self.counting, self._name = earlier.counting, earlier._name
        self.counting.on_change = self.note_change

    def move_to(self, source: Source) -> None:
        """More of the capture has appeared, such as its PROF folder."""
        self.source = source
        self.close(State.WAITING)

    def close(self, state: State) -> None:
        if self._reading:
            self._stored_name()
            self._reading.close()
        if state != State.WAITING:
            self.counting.end_reading()
        self._reading, self.state = None, state
        self.note_change()
        self.due = time.monotonic() + (0 if state == State.WAITING else self._recheck_seconds())

    def check(self) -> None:
        """Looks whether a capture that is closed has grown, or has been deleted."""
        began, signature = time.monotonic(), survey(self.source, self._signature)
        # A long capture has tens of thousands of files.
        self.due = began + max(self._recheck_seconds(), (time.monotonic() - began) / CHECK_SHARE)
        self.is_gone = not self.source.exists()
        if signature.exceeds(self._signature):
            self._grew_at, self.caught_up_at = _monotonic(signature.changed_ns), time.monotonic()
            # Closing comes first: a scrape may save the state at any moment.
            self.close(State.WAITING)
            self._signature = signature
        elif self.state == State.HELD and not self.is_gone and self._outputs.has_space(self._needed_bytes):
            self.caught_up_at = time.monotonic()
            self.close(State.WAITING)

    def turn(self) -> Iterator[None]:
        """Does what is due, yielding between batches."""
        try:
            yield from self._follow(self._reading or self._open())
        except Exception as error:
            log.error("%s: %s", self.source.folder, describe(error), exc_info=not isinstance(error, OSError))
            self._registry.figures.failures += 1
            self.counting.could_not_read(self.named)
            self._summary = self._summary | {"problems": [text_of(describe(error))]}
            self._signature = Signature() if isinstance(error, OSError) else survey(self.source, self._signature)
            self.close(State.FAILED)

    def _recheck_seconds(self) -> float:
        if self.state == State.HELD:
            return HELD_SECONDS
        if self.is_resting or self.state == State.FAILED:
            return RECHECK_SECONDS
        # Short windows finish by the hundred each minute. A job that was taken for killed may only be silent.
        return max(SETTLE_SECONDS, self.idle_seconds / 2 * (self.state == State.FINISHED))

    def _open(self) -> Reading:
        self._reading = Reading(self.source, self._config, self._config.state_folder, keep_links=True)
        self.state, self._settings = State.OPEN, settings_of(self._config)
        self._opened_at = self.caught_up_at = time.monotonic()
        self._kernels_done = {}
        self.counting.begin_reading()
        return self._reading

    def _count(self, reading: Reading, progress: Progress) -> Iterator[None]:
        for update in reading.updates(progress):
            if update:
                if update.results or update.is_caught_up:
                    self._identify(reading)
                self.counting.count(update)
            yield
        if history := self._registry.history:
            yield from history.queue_kernels(reading, self._kernels_done)

    def _identify(self, reading: Reading) -> None:
        """A job that is run again may put a new capture at the same path."""
        heads, ledger = reading.tail.identifying_heads(), self.counting.ledger
        now = extent(reading.engine) if reading.engine.imports.holds_steps else None
        is_apart = now and ledger.extent and (now[0] > ledger.extent[1] or now[1] < ledger.extent[0])
        with self._registry.lock:
            if is_apart or any(ledger.heads.get(name, head) != head for name, head in heads.items()):
                self.counting = Counting(self._registry, 0, None, self.note_change)
            self.counting.ledger.heads |= heads
            self.counting.ledger.extent = now or self.counting.ledger.extent

    def _follow(self, reading: Reading) -> Iterator[None]:
        began, before = time.monotonic(), reading.bytes_read
        self.due = began + TICK_SECONDS
        # What waits for other files has given up after two such times, and then only new bytes change anything.
        live = began - max(self._grew_at, self._opened_at) < 3 * DUE_SECONDS or began - self._polled_at > DUE_SECONDS
        live &= not (self.follows_open_window and self.source.prof)
        self._polled_at = began if live else self._polled_at
        try:
            yield from self._count(reading, reading.read(live))
            if reading.bytes_read > before:
                self._grew_at = began if before else _monotonic(reading.tail.changed_ns)
            self.caught_up_at, self.modified_ns = began, reading.tail.modified_ns
            self._summarize(reading, reading.notes(final=False))
            if self._is_over(reading):
                self._signature, before = survey(self.source, self._signature), reading.bytes_read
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

    def _require_room(self, made: int) -> None:
        self._needed_bytes = made
        self._outputs.require_room(made)

    def _finish(self, reading: Reading) -> Iterator[None]:
        if not reading.engine.stale or not self.source.folder.is_dir():
            yield from self._count(reading, reading.finish())
        if reading.engine.stale and self.source.folder.is_dir():
            # A reading that has every byte before it decides anything cannot be overtaken.
            reading.close()
            reading = self._open()
            yield from self._count(reading, reading.read_once())
            yield from self._count(reading, reading.finish())
        self.counting.count(reading.final_update())
        self.state, manifest = State.FINALIZING, reading.manifest()
        self._summarize(reading, manifest.notes)
        for note in manifest.notes:
            self.counting.warn_once(self.source.folder, note)
        if manifest.has_content:
            try:
                reading.spool.require_whole()
                outputs = self._outputs
                folder = yield from finalize(
                    reading, manifest, self._config.output_folder, self._require_room, outputs.scratch_prefix
                )
            except OSError as error:
                if not is_out_of_space(error):
                    raise
                log.warning("%s: its final files wait for room: %s", self.source.folder, describe(error))
                self._summary = self._summary | {
                    "notes": [f"its final files wait for room: {text_of(describe(error))}"]
                }
                self._needed_bytes = self._needed_bytes * 5 // 4 + reading.spool.size
                self.close(State.HELD)
                return
            outputs.added(folder)
            self._summary = self._summary | {"output": text_of(folder)}
            how = "finalized" if manifest.ended else "went quiet, and was finalized as incomplete"
            steps = manifest.counts["steps"]
            log.info("%s: %s, with %d step%s, in %s", self.source.folder, how, steps, "s" * (steps != 1), folder)
        self.close(State.FINISHED if manifest.ended else State.INCOMPLETE)
