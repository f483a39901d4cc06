"""Which captures were recorded together, and what to call each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ....stream.alignment.links import Line
from ...config import ConfigError
from ...system.safe_text import text_of
from .first_pass import Survey


@dataclass(eq=False)
class Recording:
    """A capture, and what has been decided about it so far."""

    survey: Survey
    stored_at: int  # its collectives, in the scratch file
    name: str = ""  # the same for all windows of a rank
    steps: tuple[int, ...] = ()  # the chosen ones
    span: tuple[int, int] | None = None  # of what is chosen, on its own clock, unless that is all of it
    line: Line = field(default_factory=Line)  # to the trace's clock
    error: int | None = None

    @property
    def shown(self) -> tuple[int, int]:
        return self.span or self.survey.extent


def rank_order(recording: Recording) -> tuple[bool, int, str, str]:
    return recording.survey.rank is None, recording.survey.rank or 0, recording.survey.run, recording.name


def windows_of(recordings: Sequence[Recording], max_skew: int) -> list[list[Recording]]:
    """Groups them into windows, by time and with the undated last. A window is in order of rank.

    This also gives the recordings their names.
    """
    by_time = sorted(recordings, key=lambda each: (not each.survey.is_dated, each.survey.extent))
    _name(by_time)
    windows: list[_Window] = []
    near: list[_Window] = []
    for recording in by_time:
        survey = recording.survey
        near = [window for window in near if window.is_near(survey, max_skew)]
        if not (fitting := [window for window in near if window.takes(recording)]):
            fitting = [_Window(survey)]
            windows += fitting
            near += fitting
        min(fitting, key=lambda window: abs(sum(window.extent) - sum(survey.extent))).add(recording)
    return [sorted(window.recordings, key=rank_order) for window in windows]


class _Window:
    def __init__(self, first: Survey) -> None:
        self.recordings: list[Recording] = []
        self.extent, self._is_dated = first.extent, first.is_dated
        self._numbers: set[int] = set()
        self._names: set[str] = set()
        self._runs: dict[int, str] = {}  # by rank

    def is_near(self, later: Survey, max_skew: int) -> bool:
        return later.is_dated == self._is_dated and not (later.is_dated and later.extent[0] - self.extent[1] > max_skew)

    def takes(self, recording: Recording) -> bool:
        survey, (start, end) = recording.survey, recording.survey.extent
        if survey.is_marked and self._numbers and self._numbers.isdisjoint(survey.numbers):
            return False
        if survey.rank is not None and self._runs.get(survey.rank, survey.run) != survey.run:
            return False
        # One rank's long window may hold several of another's.
        return recording.name not in self._names or (survey.is_dated and (start + end) // 2 < self.extent[1])

    def add(self, recording: Recording) -> None:
        survey = recording.survey
        self.recordings.append(recording)
        self.extent = self.extent[0], max(self.extent[1], survey.extent[1])
        self._numbers |= survey.numbers if survey.is_marked else set()
        self._names.add(recording.name)
        self._runs |= {} if survey.rank is None else {survey.rank: survey.run}


def _name(by_time: Sequence[Recording]) -> None:
    """Names each by its rank, with as much of the rest as it takes to tell two processes apart."""
    _refuse_simultaneous(by_time)
    series: dict[tuple[object, ...], list[list[Recording]]] = {}
    for recording in by_time:
        survey = recording.survey
        is_known = survey.is_dated and (survey.rank is not None or survey.worker)
        alike = series.setdefault(_identity(survey) if is_known else (survey.source,), [])
        if own := next((each for each in alike if not _coincide(each[-1].survey, survey)), None):
            own.append(recording)
        else:
            alike.append([recording])
    processes = [each for alike in series.values() for each in alike]
    width = len(str(max(each.survey.rank or 0 for each in by_time)))
    choices = [_names(each[0].survey, width) for each in processes]
    uses = Counter(name for names in choices for name in set(names))
    for names, process in zip(choices, processes, strict=True):
        for recording in process:
            recording.name = next((name for name in names if uses[name] == 1), names[-1])


def _coincide(first: Survey, later: Survey) -> bool:
    """A process's windows may overlap a little, since its device runs behind it."""
    overlap = min(first.extent[1], later.extent[1]) - later.extent[0]
    have_other_steps = first.is_marked and later.is_marked and first.numbers.isdisjoint(later.numbers)
    return 2 * overlap > min(end - start for start, end in (first.extent, later.extent)) and not have_other_steps


def _identity(survey: Survey) -> tuple[object, ...]:
    return survey.run, survey.rank, survey.worker, survey.devices


def _names(survey: Survey, width: int) -> list[str]:
    place = " ".join(filter(None, (survey.worker, *(f"device {each}" for each in survey.devices[:1]))))
    capture, path = text_of(survey.source.name), text_of(survey.source.key)
    if survey.rank is None:
        return [place, capture, path] if survey.worker else [capture, path]
    rank = f"rank {survey.rank:0{width}}"
    return [rank, *(f"{rank} ({each})" for each in (survey.run, place, capture, path) if each)]


def _refuse_simultaneous(by_time: Sequence[Recording]) -> None:
    """Two jobs at once have the same ranks, groups and steps, and nothing says which captures go together."""
    latest: dict[int, Survey] = {}
    for survey in (each.survey for each in by_time):
        if survey.rank is None or not survey.is_dated:
            continue
        other = latest.get(survey.rank)
        # Within a run, other devices with the same rank only show that the launcher set none.
        if other and _coincide(other, survey) and (other.run != survey.run or _identity(other) == _identity(survey)):
            raise ConfigError(
                f"rank {survey.rank} was recorded twice at the same time, in {other.source.key} and "
                f"{survey.source.key}: name the captures of one job, once each"
            )
        latest[survey.rank] = survey
