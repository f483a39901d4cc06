"""Finds the step at which a regression began. That is some steps before there is enough evidence to detect it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from .baseline import STEP, Baseline, Figures

LOOKBACK = 128  # steps


class Sample(NamedTuple):
    number: int
    time: float
    figures: Figures


class Onset(NamedTuple):
    first_slow: Sample
    last_normal: int | None  # the number of the judged step before that. Unprofiled steps may lie between the two
    figures: Figures  # of a typical slow step


def find_onset(samples: Sequence[Sample], before: Baseline, after: Figures) -> Onset:
    """Splits the samples where those before are most like the old level, and the rest most like the new one."""
    normal = before.medians()
    growth = {name: after[name] - normal[name] for name in normal if name in after}
    # A phase that holds most of the growth often has less noise than the whole step.
    name = max(
        (name for name in growth if growth[name] >= growth[STEP] / 2),
        key=lambda name: growth[name] / max(1, before.sigma(name)),
    )

    def vote(sample: Sample) -> float:
        """From -0.5 for the old level to 0.5 for the new one. The limits keep a spike from outvoting other steps."""
        if name not in sample.figures:
            return 0
        share = (sample.figures[name] - normal[name]) / growth[name]
        return min(1, max(0, share)) - 0.5

    totals = list(accumulate(map(vote, reversed(samples))))
    first = len(samples) - 1 - totals.index(max(totals))
    return Onset(samples[first], samples[first - 1].number if first else None, after)
