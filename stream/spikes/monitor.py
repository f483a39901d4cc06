"""Watches one series: keeps its latest steps, and its spikes with their explanations."""

from collections import defaultdict, deque
from dataclasses import dataclass

from ..results import Finished, Step, link_bytes
from .baseline import STEP, Figures, figures_of
from .breakdown import Breakdown
from .detector import Detector, Verdict
from .explanation import Explanation, explain
from .window import MAX_BYTES, Window

KEPT_SPIKES = 50
KEPT_TRACES = 10
USUAL_STEPS = 7  # the normal steps that a spike is compared with
USUAL_EVERY = 8  # once there are enough, only some are broken down, as that takes time


@dataclass(eq=False)
class Spike:
    step: Step
    time: float  # when the step ended, in Unix seconds
    signals: tuple[str, ...]
    period: int | None
    begins_regression: bool
    figures: Figures
    normal: Figures
    explanation: Explanation
    around: list[Finished]  # the step and its neighbours, for as long as their links are kept
    id: int = 0


class Monitor:
    def __init__(self, window_steps: int) -> None:
        self.window = Window(window_steps)
        self.detector = Detector()
        self.spikes: deque[Spike] = deque(maxlen=KEPT_SPIKES)
        self._usual = defaultdict[int, deque[Breakdown]](lambda: deque(maxlen=USUAL_STEPS))  # by profiler level
        self._normal_steps = 0
        self._previous: Finished | None = None
        self._awaits_next: Spike | None = None

    def add(self, finished: Finished, time: float, level: int = 0) -> tuple[Verdict, Spike | None]:
        step, links, is_first = finished
        self.window.add(finished)
        previous, self._previous = None if is_first else self._previous, finished
        if self._awaits_next and self._awaits_next.around and not is_first:
            self._awaits_next.around.append(finished)
        figures, spike, usual = figures_of(step), None, self._usual[level]
        idle_before = step.start_ns - links.start if links and step.start_ns is not None else 0
        figures |= {name: figures[name] + idle_before for name in (STEP, "free") if name in figures}
        verdict = self.detector.judge(step.step or 0, figures, is_first, time, level)
        if verdict.spiked or verdict.regressed:
            explanation = explain(figures, verdict.normal, links, usual)
            around = [each for each in (previous, finished) if each and links and each.links]
            spike = Spike(
                step,
                time,
                verdict.spiked,
                verdict.period,
                verdict.regressed,
                figures,
                verdict.normal,
                explanation,
                around,
            )
            self.spikes.append(spike)
            self._trim_traces()
        elif links and (verdict.normal or not (is_first and usual)):
            self._normal_steps += 1
            if len(usual) < USUAL_STEPS or not self._normal_steps % USUAL_EVERY:
                usual.append(Breakdown.of(links))
        if verdict.rebased:
            usual.clear()
        self._awaits_next = spike
        return verdict, spike

    def forget_normal(self) -> None:
        self.detector = Detector()
        self._usual.clear()

    def _trim_traces(self) -> None:
        size = 0
        for age, spike in enumerate(reversed(self.spikes)):
            size += sum(map(link_bytes, spike.around))
            if age and (age >= KEPT_TRACES or size > MAX_BYTES):
                spike.around = []
