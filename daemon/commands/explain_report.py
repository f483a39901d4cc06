"""`explain` on a terminal: a spike, and a run's advice."""

from collections.abc import Iterator
from datetime import datetime

import click

from ...exporters.series.api_views import View
from ...stream.costs.advice import Advice
from ...stream.spikes.baseline import STEP
from ...stream.wording import counted, spell
from ..system.safe_text import printable


def spike_text(view: View) -> str:
    who = [f"{key} {view[key]}" for key in ("run", "rank", "worker", "device") if view[key] not in (None, "")]
    took = f"{spell(view['ns'][STEP])}, normally {spell(view['normal_ns'][STEP])}"
    when = datetime.fromtimestamp(view["time"]).strftime("%Y-%m-%d %H:%M:%S")
    cause, *details = view["lines"]
    if view["begins_regression"]:
        kind, took = "regression begins", f"steps now take {took}"
        details += _detection(view)
    else:
        kind = f"periodic, every {view['period']} steps" if view["period"] else "spike"
    if "trace" in view:
        details.append(f"trace: {view['trace']}")
    title = click.style(printable(f"Step {view['step']} of {', '.join(who)}: {took} ({kind}, {when})"), bold=True)
    return "\n".join([title, f"  {printable(cause)}", *(f"    {printable(line)}" for line in details)]) + "\n"


def _detection(view: View) -> Iterator[str]:
    detected, last_normal = view.get("detected_at_step"), view.get("last_normal_step")
    if detected is None:
        return
    yield f"detected at step {detected}"
    if last_normal is None:
        yield "it may have begun earlier: no normal step is in memory"
    elif last_normal != view["step"] - 1:
        yield f"it may have begun at any time after step {last_normal}: no step between the two was judged"


def advice_text(advice: Advice) -> str:
    basis = f"{counted(advice.steps, 'step' if advice.per == 'step' else 'span')} on {counted(advice.ranks, 'rank')}"
    mean = "" if advice.step_ns is None else f", {spell(advice.step_ns)} on average"
    title = f"{'Advice' if advice.points else 'No advice'} for run {advice.run} ({basis}{mean})"
    return "\n".join([click.style(printable(title), bold=True), *map(printable, _advice_lines(advice))]) + "\n"


def _advice_lines(advice: Advice) -> Iterator[str]:
    for place, point in enumerate(advice.points, 1):
        yield f"  {place}. {point.title}: {spell(point.at_stake_ns)} at stake, {point.share:.0%} of the {advice.per}"
        yield from (f"     {line}" for line in point.evidence)
        yield f"     Try: {point.remedy}"
    yield from (f"  {note}" for note in advice.notes)
