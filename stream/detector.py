"""Judges each step of a series against its baseline, which carries across captures."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from .baseline import STEP, Baseline, Figures
from .periods import Periods, SavedPeriods

SIGNALS = STEP, "bubble", "free", "communication"
RECENT, SHIFTED = 10, 8  # a change is lasting once this many of the recent steps show it
SHIFT_SHARE = 0.05
SHIFT_SIGMAS = 1.7
# A regression becomes the new normal once it has lasted this long, in both.
REGRESSION_STEPS = 50
REGRESSION_SECONDS = 3600


class Verdict(NamedTuple):
    normal: Figures  # empty if the step was not judged
    spiked: tuple[str, ...] = ()
    period: int | None = None
    regressed: bool = False  # a regression begins with this step
    rebased: bool = False  # what was normal no longer is


@dataclass
class Regression:
    normal_ns: int
    since: float
    steps: int = 0


class SavedTrack(msgspec.Struct):
    baseline: list[Figures]
    recent: list[tuple[Figures, bool]]
    regression: Regression | None


class SavedDetector(msgspec.Struct):
    later: SavedTrack
    firsts: SavedTrack
    judges_firsts: bool
    follows_a_first: bool
    periods: SavedPeriods


class _Track:
    """Steps that are comparable with each other."""

    def __init__(self, saved: SavedTrack | None = None) -> None:
        saved = saved or SavedTrack([], [], None)
        self.baseline, self.regression = Baseline(saved.baseline), saved.regression
        self._recent = deque(saved.recent)  # with whether each is still to join the baseline

    def saved(self) -> SavedTrack:
        return SavedTrack(list(self.baseline), list(self._recent), self.regression)

    def add(self, figures: Figures, is_normal: bool) -> None:
        # The recent steps are held back, so that a change cannot drag the baseline along.
        joins_now = is_normal and len(self.baseline) < 2 * RECENT
        self._recent.append((figures, is_normal and not joins_now))
        if joins_now:
            self.baseline.add(figures)
        if len(self._recent) > RECENT and (oldest := self._recent.popleft())[1]:
            self.baseline.add(oldest[0])

    def _shifted(self, name: str, sign: int, normal: Figures) -> list[Figures]:
        margin = max(SHIFT_SHARE * normal[STEP], SHIFT_SIGMAS * self.baseline.sigma(name))
        shifted = [each for each, _ in self._recent if name in each and sign * (each[name] - normal[name]) > margin]
        return shifted if len(shifted) >= SHIFTED else []

    def follow_shift(self, normal: Figures, time: float) -> Verdict:
        shifted = next(filter(None, (self._shifted(name, sign, normal) for name in normal for sign in (1, -1))), None)
        # A quiet phase shows a change sooner than the noisier whole does.
        rebased, regressed = bool(shifted), False
        if shifted:
            self.baseline = Baseline(shifted)
            self._recent.clear()
            regressed = self.baseline.medians()[STEP] > normal[STEP] * (1 + SHIFT_SHARE)
        if regressed:
            self.regression = Regression(self.regression.normal_ns if self.regression else normal[STEP], time)
        elif regression := self.regression:
            regression.steps += 1
            recovered = self.baseline.medians()[STEP] <= regression.normal_ns * (1 + SHIFT_SHARE / 2)
            if recovered or (regression.steps >= REGRESSION_STEPS and time - regression.since >= REGRESSION_SECONDS):
                self.regression = None
        return Verdict(normal, regressed=regressed, rebased=rebased)


class Detector:
    """A window's first step is slow, and waits for other ranks to start. It is judged only if windows have no other,
    and then against the first steps before it."""

    def __init__(self) -> None:
        self._later, self._firsts = _Track(), _Track()
        self._track = self._later
        self._periods = Periods()
        self._follows_a_first = False

    @property
    def normal(self) -> Figures:
        return self._track.baseline.medians()

    @property
    def slowdown(self) -> float | None:
        """Step time as a multiple of what it was before the regression: 1 if there is none."""
        step_ns, regression = self.normal.get(STEP), self._track.regression
        return None if step_ns is None else step_ns / max(1, regression.normal_ns) if regression else 1

    def saved(self) -> SavedDetector:
        tracks = self._later.saved(), self._firsts.saved()
        return SavedDetector(*tracks, self._track is self._firsts, self._follows_a_first, self._periods.saved())

    def restore(self, saved: SavedDetector) -> None:
        self._later, self._firsts, self._periods = _Track(saved.later), _Track(saved.firsts), Periods(saved.periods)
        self._track, self._follows_a_first = self._firsts if saved.judges_firsts else self._later, saved.follows_a_first

    def restart(self) -> None:
        """A new process compiles and warms up in its first window."""
        self._follows_a_first = False

    def judge(self, number: int, figures: Figures, is_first: bool, time: float) -> Verdict:
        is_judged, self._follows_a_first = self._follows_a_first or not is_first, is_first
        track = self._firsts if is_first else self._later
        if not figures:
            return Verdict({})
        normal = track.baseline.medians()
        if not (is_judged and normal):
            track.add(figures, is_normal=True)
            self._periods.note(number, is_normal=False)
            return Verdict({})
        self._track = track
        excess = {name: figures[name] - median for name, median in normal.items() if name in figures}
        margin = track.baseline.spike_margin
        spiked = tuple(name for name in SIGNALS if name in excess and excess[name] > margin(name, normal[STEP]))
        self._periods.note(number, is_normal=not spiked)
        if spiked:
            worst = max(excess.keys() - {STEP} or {STEP}, key=excess.__getitem__)
            if period := self._periods.period_of(number, worst, max(excess.values())):
                return Verdict(normal, spiked, period)
        track.add(figures, is_normal=not spiked)
        return track.follow_shift(normal, time)._replace(spiked=spiked)
