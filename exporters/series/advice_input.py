"""A live series' latest steps, totalled for the advice when it is asked for."""

from collections.abc import Sequence

from ...stream.costs.totals import Rank
from ...stream.costs.waste import measure_waste
from ...stream.results import Finished, Step
from .series import Series

# An answer takes time from the reading, so the series share a number of steps. Ranks do much the same in each.
SHARED_STEPS = 128
LEAST_STEPS, MOST_STEPS = 4, 32  # of one series


def steps_to_advise_on(series: Series, number: int | None, series_count: int) -> list[Finished]:
    """Those that still have their links, if any do. A series without marks has only its phases so far."""
    steps = [each for each in series.monitor.window.steps() if number in (None, each.step.step)]
    if not series.steps and number is None and (duration := sum(series.phase_ns.values())):
        span = Step(duration_ns=duration)
        for phase, ns in series.phase_ns.items():
            setattr(span, f"{phase}_ns", ns)
        return [Finished(span)]
    most = min(MOST_STEPS, max(LEAST_STEPS, SHARED_STEPS // series_count))
    return ([each for each in steps if each.links] or steps)[-most:]


def rank_of(series: Series, steps: Sequence[Finished]) -> Rank:
    labels, info = series.labels, series.info
    number, stage = (int(text) if text else None for text in (info.rank, info.stage))
    rank = Rank(number, f"{labels.worker} device {labels.device}" if labels.device else labels.worker, stage)
    for finished in steps:
        rank.add(finished, [finished.links] if finished.links else [], measure_waste)
    return rank
