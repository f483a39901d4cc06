"""The advice in `explain`, on a terminal."""

from collections.abc import Iterator

import click

from ...stream.costs.advice import Advice
from ...stream.spikes.explanation import spell
from ..system.safe_text import printable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def advice_text(advice: Advice) -> str:
    basis = f"{counted(advice.steps, 'step' if advice.per == 'step' else 'span')} on {counted(advice.ranks, 'rank')}"
    mean = "" if advice.step_ns is None else f", {spell(advice.step_ns)} on average"
    title = f"{'Advice' if advice.points else 'No advice'} for run {advice.run} ({basis}{mean})"
    return "\n".join([click.style(printable(title), bold=True), *map(printable, _lines(advice))]) + "\n"


def _lines(advice: Advice) -> Iterator[str]:
    for place, point in enumerate(advice.points, 1):
        yield f"  {place}. {point.title}: {spell(point.at_stake_ns)} at stake, {point.share:.0%} of the {advice.per}"
        yield from (f"     {line}" for line in point.evidence)
        yield f"     Try: {point.remedy}"
    yield from (f"  {note}" for note in advice.notes)
