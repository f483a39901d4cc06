"""Whether the captures can be read, and whether the latest hold what the metrics need."""

import os
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ....stream.results import Step
from ...analysis import Analysis
from ...config import Config
from ...discovery.skipped import Skipped, SkipReason
from ...discovery.sources import Source, walk
from ...discovery.worker_filter import is_wanted
from ...reading.tail import Tail
from ...system.safe_open import open_plain
from ...system.safe_text import describe
from .findings import Finding

SEARCH_SECONDS = OPEN_SECONDS = 2
READ_SECONDS = 3  # for each capture
CAPTURES_READ = 3
FILES_OPENED = 200  # in each capture
REFUSALS_SHOWN = 3
SKIPS_SHOWN = 10
_FIXES = {
    SkipReason.LINK: "if it leads to captures, add its target to watch",
    SkipReason.NO_DATA: "unless its window has just opened, look in that rank's log for an error of the profiler",
}
_GAIN_ACCESS = (
    "run as the user who trains, or with CAP_DAC_READ_SEARCH as the systemd unit does (on NFS only the former helps)"
)


class _TooLarge(Exception):
    pass


class _Tally:
    """Counts the steps of one capture by what they have."""

    def __init__(self) -> None:
        self.numbered = self.timed = self.with_phases = self.incomplete = 0
        self._causes: set[str] = set()

    def add(self, step: Step) -> None:
        self.numbered += step.step is not None
        self.timed += step.duration_ns is not None
        self.with_phases += step.compute_ns is not None
        # The last steps of a window that is still open are always cut short.
        self.incomplete += not (step.complete or step.cut_short)
        if step.missing:
            self._causes.add(step.missing)

    @property
    def causes(self) -> str:
        return "; ".join(sorted(self._causes))


def check_captures(root: Path, config: Config) -> Iterator[Finding]:
    skips: list[Skipped] = []
    sources: list[Source] = []
    more, deadline = "", time.monotonic() + SEARCH_SECONDS
    for source in walk(root, skips.append):
        sources += [source] if source else []
        if time.monotonic() > deadline:
            more = f" in the first {SEARCH_SECONDS} s of the search"
            break
    refusals = [skipped.error for skipped in skips if skipped.error]
    latest = (each for each in sorted(sources, key=_modified_ns, reverse=True) if is_wanted(each, config.workers))
    wanted, readable, deadline = 0, [], time.monotonic() + OPEN_SECONDS
    for source in latest:
        wanted += 1
        if refusal := _refusal(source):
            refusals.append(refusal)
        else:
            readable.append(source)
        if time.monotonic() > deadline:
            break

    if wanted:
        counts = f"{len(sources)}; opened: {len(readable)}; read: the latest {min(CAPTURES_READ, len(readable))}"
        yield Finding("ok", f"{root}: captures found{more}: {counts}")
    elif sources:
        text = f"{root}: workers matches none of the {len(sources)} captures found{more}"
        yield Finding("warning", text, "compare its patterns with the worker that `stepwatch analyze --json` prints")
    elif not refusals and os.path.isdir(root):
        yield Finding("warning", f"{root}: no capture found{more}", "point the profiler's output here, or watch that")
    elif not refusals:
        yield Finding("warning", f"{root} is not a folder yet", "correct its name, unless the job will make it")
    for refusal in refusals[:REFUSALS_SHOWN]:
        # Our own refusals, of links and the like, have no error number.
        fix = _GAIN_ACCESS if refusal.errno else "put a plain copy in its place"
        yield Finding("error", f"cannot read {describe(refusal)}", fix)
    if (others := len(refusals) - REFUSALS_SHOWN) > 0:
        yield Finding("error", f"{root}: {others} more captures or folders cannot be read", _GAIN_ACCESS)
    yield from _name_skipped(root, skips)
    for source in readable[:CAPTURES_READ]:
        yield from _check_content(source, config)


def _name_skipped(root: Path, skips: list[Skipped]) -> Iterator[Finding]:
    for reason, fix in _FIXES.items():
        own = [skipped for skipped in skips if skipped.reason is reason]
        for skipped in own[:SKIPS_SHOWN]:
            yield Finding("warning", str(skipped), fix)
        if (others := len(own) - SKIPS_SHOWN) > 0:
            yield Finding("warning", f"{root}: {others} more are skipped for the same reason", fix)


def _modified_ns(source: Source) -> int:
    try:
        return os.lstat(source.folder / (source.file or "")).st_mtime_ns
    except OSError:
        return 0


def _refusal(source: Source) -> OSError | None:
    """Files are opened, because access() denies what the capability allows."""
    tail = Tail(source, lambda _: True)
    tail.survey()
    for name in islice([*tail.errors, *tail.files], FILES_OPENED):
        try:
            if name in tail.errors:
                os.scandir(source.folder / name).close()
            else:
                os.close(open_plain(source.folder / name))
        except FileNotFoundError:
            continue
        except OSError as error:
            return OSError(error.errno, error.strerror, str(source.folder / name))
    return None


def _check_content(source: Source, config: Config) -> Iterator[Finding]:
    place, deadline = source.key if source.shared or source.file else source.folder, time.monotonic() + READ_SECONDS

    def on_progress(*_: object) -> None:
        if time.monotonic() > deadline:
            raise _TooLarge

    analysis = Analysis(source, config.changed(steps=(), min_free_mb=0), on_progress=on_progress)
    tally = _Tally()
    try:
        for step in analysis:
            tally.add(step)
            on_progress()
    except _TooLarge:
        yield Finding("warning", f"{place} is too large to judge in {READ_SECONDS} s", "run `stepwatch analyze` on it")
        return
    except OSError as error:
        yield Finding("error", f"{place}: {describe(error)}", "run `stepwatch analyze` on it")
        return
    manifest = analysis.manifest
    assert manifest
    steps = tally.numbered
    has_device_data = tally.with_phases > 0 or manifest.counts["tasks"] > 0
    is_live = not manifest.ended and time.time() - analysis.reading.changed_at < config.quiet_seconds
    if is_live and not (steps and has_device_data):
        text = f"{place} is still being written, and has no {'device data' if steps else 'steps'} yet"
        yield Finding("warning", text, "check again once the profiler has stopped: it writes in bursts")
        return
    if manifest.problems and not is_live:
        yield Finding("warning", f"{place} is damaged: {manifest.problems[0]}", "`stepwatch analyze` lists all of it")
    if not steps:
        fix = "; ".join(manifest.notes) or "give the profiler a schedule, and call its step() after each step"
        yield Finding("error", f"{place} has no steps", fix)
    if not has_device_data:
        fix = "put ProfilerActivity.NPU in activities, and keep the PROF_* folder; a job on a CPU has no device data"
        yield Finding("error", f"{place} has no device data, so no step has phases", fix)
    if steps and not tally.timed:
        fix = "keep the PROF_* folder, which holds the clock anchor, or set counter_mhz"
        yield Finding("error", f"{place} has no step times: {tally.causes}", fix)
    elif steps and has_device_data:
        yield _judge_steps(place, tally, is_live)


def _judge_steps(place: Path, tally: _Tally, is_live: bool) -> Finding:
    fix = "`stepwatch analyze` shows each step, with the cause"
    if not tally.with_phases:
        return Finding("warning" if is_live else "error", f"{place} has no step with phases: {tally.causes}", fix)
    if tally.incomplete:
        text = f"{place}: {tally.incomplete} of {tally.numbered} steps are incomplete: {tally.causes}"
        return Finding("warning", text, fix)
    return Finding("ok", f"{place} has device data, and steps: {tally.numbered}")
