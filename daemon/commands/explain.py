"""`stepwatch explain`: the spikes of a running daemon or of finished captures with their causes, and advice."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import click
import msgspec

from ...exporters.series.api_views import View, spike_view
from ...exporters.trace.excerpt import excerpt
from ...stream.costs.advice import Advice, advise_runs
from ...stream.costs.pipeline import Shape
from ...stream.costs.waste import measure_waste
from ...stream.spikes.baseline import MIN_STEPS, STEP
from ...stream.spikes.explanation import spell
from ..analysis import Analysis
from ..config import Config
from ..discovery.names import window_order
from ..discovery.sources import require_outside_captures
from ..reading.offline_spikes import SpikeFinder
from ..server.client import Client
from ..system.disk import replacing
from ..system.safe_text import describe, printable
from .advice_report import advice_text
from .analyze import report_capture, say
from .final_captures import check_final, sources_or_finals
from .rank_totals import CaptureTotals, Ranks, merge_ranks


class Found(NamedTuple):
    view: View
    trace: Callable[[], bytes]


class Choice(NamedTuple):
    run: str | None
    rank: int | None
    step: int | None

    def admits(self, view: View) -> bool:
        return all(wanted in (None, view[key]) for key, wanted in self._asdict().items())


class FromDaemon:
    all_well = judged_any = True

    def __init__(self, client: Client, choice: Choice) -> None:
        self._client, self._choice = client, choice

    def __iter__(self) -> Iterator[Found]:
        for view in reversed(self._client.json("spikes")["spikes"]):
            yield Found(view, partial(self._client.get, f"spikes/{view['id']}/trace"))

    def advice(self, shape: Shape) -> list[Advice]:
        query = {key: value for key, value in (self._choice._asdict() | shape._asdict()).items() if value is not None}
        answer = self._client.json(f"advice?{urlencode(query, errors='surrogateescape')}")
        return msgspec.convert(answer["advice"], list[Advice])


class FromCaptures:
    """Judges the captures' steps as the daemon would have."""

    def __init__(self, paths: Sequence[Path], config: Config, choice: Choice, with_advice: bool) -> None:
        sources, self.all_well = sources_or_finals(paths)
        self._unread = iter(sorted(sources, key=window_order))
        self._config, self._choice, self._with_advice = config.changed(steps=()), choice, with_advice
        self._ranks: Ranks = {}
        self._judge = SpikeFinder()

    @property
    def judged_any(self) -> bool:
        return any(series.monitor.detector.normal for series in self._judge.series.values())

    def advice(self, shape: Shape) -> list[Advice]:
        deque(self, maxlen=0)  # reads the captures, unless their spikes have been taken
        run, number, _ = self._choice
        chosen = (each for each in self._ranks.items() if run in (None, each[0].run) and number in (None, each[0].rank))
        return advise_runs(((place.run, rank) for place, rank in chosen), shape)

    def __iter__(self) -> Iterator[Found]:
        for analysis in (Analysis(source, self._config, keep_links=True) for source in self._unread):
            try:
                yield from self._spikes(analysis)
                self.all_well &= report_capture(analysis)
            except BrokenPipeError:
                raise
            except OSError as error:
                self.all_well = False
                say(f"error: {analysis.reading.source.folder}: {describe(error)}")

    def _spikes(self, analysis: Analysis) -> Iterator[Found]:
        reading, waiting = analysis.reading, dict[int | None, list[Found]]()
        totals = CaptureTotals(reading, measure_waste)
        for finished in analysis.finished():
            step = finished.step
            totals.add(finished, self._with_advice and self._choice.step in (None, step.step))
            if step.step is None or step.cut_short:
                continue
            spikes = self._judge.judge(reading, finished)
            # A spike waits for the next step, which belongs in its trace.
            if step.device in waiting:
                yield from waiting.pop(step.device)
            for spike in spikes:
                view = spike_view(self._judge.series_of(reading, step.device), spike)
                waiting.setdefault(step.device, []).append(Found(view, partial(excerpt, spike.around)))
        check_final(analysis)
        merge_ranks(self._ranks, totals.ranks())
        yield from (found for each in waiting.values() for found in each)


def show_spikes(spikes: Iterable[Found], choice: Choice, as_json: bool, traces: Path | None) -> int:
    """Returns how many there were."""
    if traces:
        require_outside_captures("--traces", traces.resolve())
    count = 0
    for view, trace in filter(lambda found: choice.admits(found.view), spikes):
        count += 1
        if traces and view["has_trace"]:
            traces.mkdir(0o700, parents=True, exist_ok=True)
            path = traces / f"spike-{view['id']}-step-{view['step']}.json"
            with replacing(path) as file:
                file.write(trace())
            view["trace"] = printable(path)
        click.echo(msgspec.json.encode(view) if as_json else _text(view))
    return count


def show_advice(runs: Sequence[Advice], as_json: bool) -> None:
    for advice in runs:
        click.echo(msgspec.json.encode(advice) if as_json else advice_text(advice))
    if not runs:
        click.echo("There is no step to advise on.", err=True)


def no_spikes(judged_any: bool) -> str:
    too_few = f": a baseline takes {MIN_STEPS} timed steps, besides each window's first"
    return "No spikes." if judged_any else f"No step could be judged{too_few}."


def _text(view: View) -> str:
    who = [f"{key} {view[key]}" for key in ("run", "rank", "worker", "device") if view[key] not in (None, "")]
    kind = f"periodic, every {view['period']} steps" if view["period"] else "spike"
    kind = "regression begins" if view["begins_regression"] else kind
    when = datetime.fromtimestamp(view["time"]).strftime("%Y-%m-%d %H:%M:%S")
    took = f"{spell(view['ns'][STEP])}, normally {spell(view['normal_ns'][STEP])}"
    title = click.style(printable(f"Step {view['step']} of {', '.join(who)}: {took} ({kind}, {when})"), bold=True)
    lines = [*view["lines"], *([f"trace: {view['trace']}"] if "trace" in view else [])]
    return (
        "\n".join([title, *(f"{'    ' if place else '  '}{printable(line)}" for place, line in enumerate(lines))])
        + "\n"
    )
