"""A live series' latest steps, totalled for the advice when it is asked for."""

from collections.abc import Sequence

from ..stream.costs.totals import Rank
from ..stream.costs.waste import measure_waste
from ..stream.results import Finished, Step
from .series import Series

MOST_STEPS = 32  # of each series, since an answer takes time from the reading


def steps_to_advise_on(series: Series, number: int | None) -> list[Finished]:
    """Those that still have their links, if any do. A series without marks has only its phases so far."""
    steps = [each for each in series.monitor.window.steps() if number in (None, each.step.step)]
    if not series.steps and number is None and (duration := sum(series.phase_ns.values())):
        span = Step(duration_ns=duration)
        for phase, ns in series.phase_ns.items():
            setattr(span, f"{phase}_ns", ns)
        return [Finished(span)]
    return ([each for each in steps if each.links] or steps)[-MOST_STEPS:]


def rank_of(series: Series, steps: Sequence[Finished]) -> Rank:
    labels, info = series.labels, series.info
    number, stage = (int(text) if text else None for text in (info.rank, info.stage))
    rank = Rank(number, f"{labels.worker} device {labels.device}" if labels.device else labels.worker, stage)
    for finished in steps:
        rank.add(finished, [finished.links] if finished.links else [], measure_waste)
    return rank
