"""The course of `stepwatch merge`, and when it fails."""

import gzip
import io
import pickle
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple, cast

from ....exporters.merged.summary import RankSummary, slow_ranks
from ....exporters.merged.table import CollectivesTable
from ....exporters.merged.trace import DETAILS, MergedTrace, Place
from ....exporters.trace.layers import DAY_NS
from ....exporters.trace.parts import Stretches, TimeRange
from ....stream.columns.rows import MILLISECOND
from ....stream.formats.common.unzip import is_zipped
from ...config import Config
from ...discovery.sources import Source
from ...errors import CaptureError
from ...reading.finalize import GZIP_LEVEL, ROOM_SECONDS
from ...reading.output_options import options_of
from ...system.cores import spare_cores
from ...system.disk import MB, replacing, require_space
from ...system.process_pool import map_in_order
from ...system.safe_text import describe, text_of
from ..analyze import say
from ..final_captures import sources_or_finals
from .align import Window, step_options
from .first_pass import opened, survey
from .report import Result, print_result
from .size_limit import Choice, choose
from .targets import targets
from .windows import Recording, rank_order, windows_of

MOST_JOBS = 4  # unless more are asked for: each holds an engine
MOST_DAYS = 7  # Perfetto reads times as doubles. Weeks from the base they lose nanoseconds, and it drops slices
WELL_OVER = 1.5  # times the limit, since the size was only estimated


class Request(NamedTuple):
    paths: Sequence[Path]
    output: Path
    detail: str | None
    max_skew: int
    jobs: int | None
    as_json: bool


def merge_paths(request: Request, config: Config) -> bool:
    """Returns whether all went well."""
    with tempfile.TemporaryFile() as stored:
        return _Merge(request, config, stored).run()


class _Merge:
    def __init__(self, request: Request, config: Config, stored: IO[bytes]) -> None:
        self._request, self._config, self._options, self._stored = request, config, options_of(config), stored
        self._notes: list[str] = []
        self._is_sound = True

    def run(self) -> bool:
        request = self._request
        sources, self._is_sound = sources_or_finals(request.paths)
        trace, table = targets(request.output, sources)
        if not (recordings := self._survey(sources)):
            return False
        choice = choose(windows_of(recordings, request.max_skew), self._options, request.detail)
        if not choice.windows:
            numbers = {number for each in recordings for number in each.survey.numbers}
            there = f"theirs are from {min(numbers)} to {max(numbers)}" if numbers else "they have no step marks"
            say(f"error: no capture has any of the steps that were asked for: {there}")
            return False
        self._notes += choice.notes
        starts = [each.survey.extent[0] for window in choice.windows for each in window if each.survey.is_dated]
        base = (min(starts) - request.max_skew) // DAY_NS * DAY_NS if starts else None
        with replacing(table) as table_file, replacing(trace) as trace_file:
            with io.TextIOWrapper(table_file, "utf-8", newline="") as text:
                summaries = self._align(choice, base or 0, CollectivesTable(text, base or 0))
            size = self._write(choice, base, trace, trace_file)
        if size > WELL_OVER * self._options.max_trace_bytes:
            self._notes.append(f"the trace holds {size / MB:,.1f} MB, which is over --max-trace-mb")
        result = Result(
            trace=text_of(trace),
            table=text_of(table),
            layers=choice.detail,
            slow=slow_ranks(summaries),
            ranks=summaries,
            notes=list(dict.fromkeys(self._notes)),
        )
        print_result(result, request.as_json)
        return self._is_sound

    def _fail(self, text: str) -> None:
        say(f"error: {text}")
        self._is_sound = False

    def _survey(self, sources: Sequence[Source]) -> list[Recording]:
        recordings: list[Recording] = []
        noted = defaultdict(list)
        jobs = self._request.jobs or min(spare_cores(), MOST_JOBS)
        with map_in_order(lambda source: survey(source, self._config, self._options), sources, jobs) as results:
            for source, result in zip(sources, results, strict=True):
                if isinstance(result, OSError):
                    self._fail(f"{source.folder}: {describe(result)}")
                    continue
                found, collectives = result
                for problem in found.problems:
                    self._fail(f"{source.folder}/{problem}")
                is_empty = found.extent[1] <= found.extent[0]
                for note in found.notes + ["left out, since it has nothing with a time"] * is_empty:
                    noted[note].append(text_of(source.name))
                if not is_empty:
                    recordings.append(Recording(found, self._stored.tell()))
                    pickle.dump(collectives, self._stored)
        for note, names in noted.items():
            say(f"note: {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {note}")
        if sources and not recordings:
            self._fail("there is nothing to merge")
        return recordings

    def _align(self, choice: Choice, base: int, table: CollectivesTable) -> list[RankSummary]:
        summaries, reached = [], 0
        for number, recordings in enumerate(choice.windows, 1):
            first, moved_to = recordings[0].survey, None
            if not first.is_dated or first.extent[0] - base > MOST_DAYS * DAY_NS:
                moved_to = reached + MILLISECOND
                why = f"over {MOST_DAYS} days after the first" if first.is_dated else "without a date"
                self._notes.append(f"windows {why} are put one after another")
            window = Window(recordings, self._stored, self._request.max_skew, moved_to)
            summaries += window.tabulate(table, number)
            self._notes += window.notes
            reached = max(reached, *(end + each.line.at(end) for each in recordings for end in each.survey.extent))
        if len(choice.windows) > 1:
            self._notes.append(
                f"the captures are of {len(choice.windows)} separate windows or runs; each is aligned by itself"
            )
        return summaries

    def _write(self, choice: Choice, base: int | None, path: Path, file: IO[bytes]) -> int:
        """Returns the size before any zipping."""
        recordings = sorted((each for window in choice.windows for each in window), key=rank_order)
        floor, due, places = self._config.command_min_free_mb, 0.0, _places(recordings)
        with ExitStack() as zipping:
            if is_zipped(path.name):
                file = cast(IO[bytes], zipping.enter_context(gzip.GzipFile("", "wb", GZIP_LEVEL, file, mtime=0)))
            trace = MergedTrace(file, base, max(len(each.survey.devices) for each in recordings))
            for each in recordings:
                source, options = each.survey.source, step_options(each, self._options.level)
                with ExitStack() as reading:
                    try:
                        _, output, layers = reading.enter_context(opened(source, self._config, options))
                        if tuple(sorted(output.store.devices)) != each.survey.devices:
                            raise CaptureError("it changed while it was being merged")
                    except OSError as error:
                        self._fail(f"{source.folder}: {describe(error)}")
                        continue
                    if each.span and not each.steps:
                        part = TimeRange([each.span], {device: [each.span] for device in each.survey.devices})
                    else:
                        stretches = Stretches(output)
                        part = stretches.part(0, len(stretches.chosen))
                    for _ in trace.add(layers, part, DETAILS[choice.detail], each.line, places[each]):
                        if time.monotonic() > due:
                            due = time.monotonic() + ROOM_SECONDS
                            require_space(path.parent, floor)
            trace.close()
            return file.tell()


def _places(recordings: Sequence[Recording]) -> dict[Recording, Place]:
    """A rank's windows share its processes, unless they have other groups, and so other threads."""
    sharing = defaultdict(list)
    reached: dict[str, int] = {}
    for each in recordings:
        start, end = (edge + each.line.at(edge) for edge in each.survey.extent)
        # A viewer would drop the slices of two windows that overlap on one thread.
        apart = each if start < reached.get(each.name, start) else None
        reached[each.name] = reached[each.name] if apart else end
        sharing[each.name, each.survey.groups, apart].append(each)
    places: dict[Recording, Place] = {}
    for number, ((name, *_), own) in enumerate(sharing.items()):
        errors = [each.error for each in own if each.error is not None]
        label = "clock not aligned" if len(errors) < len(own) else f"clock within {-(-max(errors) // 1000)} us"
        places |= dict.fromkeys(own, Place(number, name, "reference clock" if errors == [0] * len(own) else label))
    return places
