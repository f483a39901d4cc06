"""One reading of a capture in the daemon, from its first byte to its final files, in short turns."""

import logging
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, TypeAlias

import msgspec

from ...exporters.manifest import Manifest
from ...stream.columns.scratch import Discarded
from ...stream.engine import Progress
from ...stream.formats.file_format import Content
from ...stream.waiting import DUE_SECONDS
from ..reading import ending
from ..reading.finalize import finalize
from ..reading.reader import Reading
from ..reading.tail import CHUNK_BYTES, Rewritten, Signature, survey
from ..reading.updates import final_update_of, updates_of
from ..system.disk import is_out_of_space
from ..system.safe_text import describe, text_of
from .ledger_claims import LedgerInUse, WrongLedger
from .lifecycle import Event, State

if TYPE_CHECKING:
    from .capture import Capture

log = logging.getLogger(__name__)

POLL_SECONDS = 0.16  # Two of them pass SIBLING_SECONDS.
SILENT_SECONDS, SILENT_POLL_SECONDS = 60, 1  # A capture that has been silent for so long is polled less often.
PROBLEMS_SHOWN = 10
MAX_SCRATCH_ATTEMPTS = 2
REREAD_SECONDS_PER_BYTE = 20 / 50e6  # Reading again may take a twentieth of the time.

# It yields between batches, and returns what has happened to the capture, if anything has.
Turn: TypeAlias = Generator[None, None, Event | None]


class OpenCapture:
    def __init__(self, capture: "Capture") -> None:
        self._capture, self._registry = capture, capture.shared.registry
        self._clock, self._folder = self._registry.clock, capture.source.folder
        self.due = self._clock.monotonic()  # When its next turn should begin.
        self._follows_open_window = False  # An earlier window of its process should be counted first.
        self._polled_at = self._held_back_at = 0.0
        self._is_finished = False  # The engine has finished. More bytes would need a new reading.
        self._was_rewritten = False
        self._is_unwritten = True
        self._begin_reading()
        self._turn: Turn | None = self._read()

    @property
    def is_in_turn(self) -> bool:
        return self._turn is not None

    @property
    def bytes_read(self) -> int:
        return self._reading.bytes_read

    @property
    def scratch_bytes_on_disk(self) -> int:
        return self._reading.spool.bytes_on_disk

    @property
    def scratch_size(self) -> int:
        """Of all that it has put into its scratch files, also in memory."""
        return self._reading.spool.size

    @property
    def silent_seconds(self) -> float:
        """For how long this reading has found nothing new."""
        return self._clock.monotonic() - max(self._capture.grew_at, self._opened_at)

    @property
    def idle_seconds(self) -> float:
        """For how long it has found nothing new, though nothing has held it back."""
        return min(self.silent_seconds, self._clock.monotonic() - self._held_back_at)

    def set_follows_open_window(self, follows: bool) -> None:
        self._follows_open_window = follows
        if follows:
            self._held_back_at = self._clock.monotonic()

    def advance(self) -> bool:
        """Do one batch of work. Returns whether the turn has more."""
        capture = self._capture
        self._turn = self._turn or (self._write() if capture.state is State.FINALIZING else self._read())
        try:
            next(self._turn)
            return True
        except StopIteration as done:
            self._turn = None
            if done.value is Event.ENDED:
                capture.claim.release()
                capture.shared.catalog.change(capture.entry, Event.ENDED)
            elif done.value:
                capture.stop(done.value)
        except LedgerInUse as conflict:
            log.debug("%s waits: %s", self._folder, conflict)
            capture.pause(conflict.is_over)
        except WrongLedger:
            capture.stop(self._read_again("it is another capture than the one that it began like"))
        except Discarded:
            if capture.scratch_attempt >= MAX_SCRATCH_ATTEMPTS:
                raise
            capture.scratch_attempt += 1
            capture.stop(self._read_again("it needs rows that were discarded for lack of disk space"))
        return False

    def until_there_is_news(self) -> Callable[[], bool]:
        """When to read the capture again if this reading is closed now: once it has grown, or can be finished."""
        capture = self._capture
        seconds = ending.arrival_seconds(self._reading) if self._is_finished else ending.stillness_needed(self._reading)
        known_ns = max(capture.signature.changed_ns, self._reading.tail.changed_ns)
        capture.signature = survey(capture.source, capture.signature)
        has_unread_bytes = capture.signature.changed_ns > known_ns
        return lambda: has_unread_bytes or capture.idle_seconds >= seconds or capture.has_grown()

    def close(self) -> None:
        if self._turn:
            self._turn.close()
        self._turn = None
        self._close_reading()

    def _begin_reading(self) -> None:
        source, attempt, config = self._capture.source, self._capture.scratch_attempt, self._registry.config
        self._reading = Reading(
            source, config, config.state_folder, keep_links=True, clock=self._clock, attempt=attempt
        )
        self._opened_at = self._clock.monotonic()
        self._kernels_queued: dict[int, int] = {}

    def _close_reading(self) -> None:
        """Remember how much was read, in case it is deleted before the final files are written."""
        claim, amounts = self._capture.claim, self._reading.amounts_read()
        if claim.record and self._is_unwritten:
            earlier = claim.record.unwritten
            claim.record.unwritten = earlier | {key: max(n, earlier.get(key, 0)) for key, n in amounts.items()}
            claim.save()
        self._reading.close()

    def _read(self) -> Turn:
        began = self._clock.monotonic()
        self.due = began + (SILENT_POLL_SECONDS if self.silent_seconds > SILENT_SECONDS else POLL_SECONDS)
        if self._is_finished:
            self._capture.caught_up_at, self.due = began, began + SILENT_POLL_SECONDS
            return self._read_again("more of it has arrived") if self._capture.has_grown() else self._confirm()
        try:
            return (yield from self._follow(began))
        except Rewritten as error:
            log.info("%s: %s was rewritten, so the capture will be read again", self._folder, error)
            self._was_rewritten = True
            return (yield from self._finish())

    def _follow(self, began: float) -> Turn:
        capture, reading, before = self._capture, self._reading, self._reading.bytes_read
        yield from self._count(reading.read(live=self._lets_waits_expire(began)))
        yield from self._queue_kernels()
        if reading.bytes_read > before:
            capture.grew_at = began if before else capture.time_of(reading.tail.changed_ns)
        capture.caught_up_at = began
        self._summarize(reading.notes(final=False))
        if capture.idle_seconds >= ending.SETTLE_SECONDS and reading.has_export_for_lost_files():
            capture.signature = survey(capture.source)
            capture.grew_at = capture.time_of(capture.signature.changed_ns)
            return self._read_again("its raw files were deleted, and an export has taken their place")
        if self._is_still():
            capture.signature, before = survey(capture.source, capture.signature), reading.bytes_read
            yield from self._count(reading.read(live=False, sweep=True))
            if reading.bytes_read == before:
                return (yield from self._finish())
            capture.grew_at = self._clock.monotonic()
        elif reading.is_stale and began - self._opened_at > reading.bytes_read * REREAD_SECONDS_PER_BYTE:
            return self._read_again("some of its data came late")
        return None

    def _lets_waits_expire(self, now: float) -> bool:
        """Whether time should pass, in this turn, for whatever in the engine waits for other files."""
        if self._follows_open_window and self._capture.source.prof:
            return False
        # A small capture that has long ended is finished in its first turn, and decoding it once is cheaper.
        signature = self._capture.signature
        is_over = signature.has_end_marker and self._capture.idle_seconds >= ending.WEAK_SETTLE_SECONDS
        if is_over and not self.bytes_read and signature.bytes < CHUNK_BYTES:
            return False
        # Every wait has expired after two such times, and then only new bytes change anything.
        if self.silent_seconds >= 3 * DUE_SECONDS and now - self._polled_at <= DUE_SECONDS:
            return False
        self._polled_at = now
        return True

    def _is_still(self) -> bool:
        idle_seconds = self._capture.idle_seconds
        if idle_seconds < ending.SETTLE_SECONDS or self._follows_open_window:
            return False
        needed = ending.stillness_needed(self._reading, may_be_arriving=not self._losses())
        return idle_seconds >= needed and not self._is_being_copied()

    def _is_being_copied(self) -> bool:
        if not (changed_ns := self._reading.tail.temporary_changed_ns()):
            return False
        return self._clock.monotonic() - self._capture.time_of(changed_ns) < ending.arrival_seconds(self._reading)

    def _finish(self) -> Turn:
        # Files that are gone or rewritten cannot be read again, so this reading is the best that there will be.
        may_repeat = not (self._was_rewritten or ending.is_gone(self._reading))
        if not (may_repeat and self._reading.is_stale):
            yield from self._count(self._reading.finish())
        if may_repeat and self._reading.is_stale:
            # A reading that has every byte before it decides anything cannot be overtaken.
            self._close_reading()
            self._capture.claim.release()
            self._begin_reading()
            yield from self._count(self._reading.read_once())
            yield from self._count(self._reading.finish())
        self._is_finished = True
        return self._confirm()

    def _confirm(self) -> Event | None:
        """Accept the finished reading, unless its damage may be that of a copy in progress."""
        reading = self._reading
        may_grow = not (self._was_rewritten or ending.is_gone(reading))
        is_fresh = self._capture.idle_seconds < ending.arrival_seconds(reading)
        if may_grow and is_fresh and not self._losses() and reading.looks_partly_copied():
            return None
        counting = self._capture.claim.count(final_update_of(reading))
        notes = reading.notes()
        self._summarize(notes)
        for note in notes:
            counting.warn_once(self._folder, note)
        return Event.ENDED

    def _count(self, progress: Progress) -> Iterator[None]:
        for update in updates_of(self._reading, progress):
            if update:
                self._capture.claim.count(update)
            yield

    def _queue_kernels(self) -> Iterator[None]:
        if (history := self._registry.history) and not self._reading.spool.has_discarded:
            yield from history.queue_kernels(self._reading, self._kernels_queued)

    def _write(self) -> Turn:
        capture = self._capture
        capture.signature = capture.signature._replace(denied=self._reading.tail.denied())
        if not self._reading.has_ended() or self._reading.tail.errors:
            # An export may have what its raw files did not give, so that is news once they are deleted.
            capture.signature = capture.signature._replace(raw=Content.NONE)
        try:
            self._reading.spool.require_whole()
            yield from self._queue_kernels()
            manifest = self._reading.manifest()
            self._report_losses(manifest)
            if manifest.has_content:
                yield from self._write_files(manifest)
        except OSError as error:
            if not is_out_of_space(error):
                raise
            return self._hold(error)
        self._is_unwritten = False
        if capture.claim.record and capture.claim.record.unwritten:
            capture.claim.record.unwritten = {}
            capture.claim.save()
        if self._was_rewritten:
            capture.signature, capture.grew_at = Signature(), self._clock.monotonic()
            return Event.CHANGED
        return Event.WRITTEN if manifest.ended else Event.WRITTEN_INCOMPLETE

    def _write_files(self, manifest: Manifest) -> Iterator[None]:
        capture, outputs = self._capture, self._capture.shared.outputs

        def require_space(written: int) -> None:
            capture.entry.needed_bytes = written
            outputs.require_space(written)

        output = self._registry.config.output_folder
        folder = yield from finalize(self._reading, manifest, output, require_space, outputs.scratch_prefix)
        outputs.added(folder)
        capture.summary = msgspec.structs.replace(capture.summary, output=text_of(folder))
        how = "finalized" if manifest.ended else "went quiet, and was finalized as incomplete"
        steps = manifest.counts["steps"]
        log.info("%s: %s, with %d step%s, in %s", self._folder, how, steps, "s" * (steps != 1), folder)

    def _hold(self, error: OSError) -> Event:
        capture, note = self._capture, f"its final files wait for disk space: {text_of(describe(error))}"
        log.warning("%s: %s", self._folder, note)
        capture.summary = msgspec.structs.replace(capture.summary, notes=[note])
        # Each attempt asks for more than the last one had, so that the attempts come to an end.
        capture.entry.needed_bytes = capture.entry.needed_bytes * 5 // 4
        capture.entry.scratch_bytes = self.scratch_size
        return Event.OUT_OF_SPACE

    def _losses(self) -> list[str]:
        """Notes on what this reading lacks of an earlier one whose final files were never written."""
        record, amounts = self._capture.claim.record, self._reading.amounts_read()
        return [
            f"only {amounts[name]} of its {earlier} {name} are left: files were deleted before these could be written"
            for name, earlier in (record.unwritten.items() if record else ())
            if amounts.get(name, earlier) < earlier
        ]

    def _report_losses(self, manifest: Manifest) -> None:
        for note in self._losses():
            log.warning("%s: %s", self._folder, note)
            manifest.notes.append(note)
            manifest.complete = False
        self._summarize(manifest.notes)

    def _summarize(self, notes: list[str]) -> None:
        problems = [text_of(str(problem)) for problem in self._reading.problems()[:PROBLEMS_SHOWN]]
        summary, steps = self._capture.summary, self._reading.step_count
        self._capture.summary = msgspec.structs.replace(summary, steps=steps, notes=notes, problems=problems)

    def _read_again(self, why: str) -> Event:
        log.info("%s: reading it again, because %s", self._folder, why)
        return Event.CHANGED
