"""`stepwatch diff`: reads both sides, and decides whether it fails."""

import os
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import msgspec

from ...stream.costs.comparison import Comparison, compare
from ...stream.costs.work import measure_work
from ..analysis import Analysis
from ..config import Config, ConfigError, step_ranges
from ..discovery.sources import Source
from ..system.process_pool import map_in_order
from ..system.safe_text import describe, text_of
from .analyze import Verdict, say, verdict_on
from .final_captures import check_final, sources_or_finals
from .rank_totals import CaptureTotals, Ranks, merge_ranks


class Selection(NamedTuple):
    text: str
    path: Path
    steps: tuple[tuple[int, int], ...]

    @classmethod
    def typed(cls, text: str) -> "Selection":
        """From `PATH` or `PATH@3,5-7`. A path that exists as typed has no range."""
        if os.path.exists(text):
            return cls(text, Path(text), ())
        path, _, steps = text.rpartition("@")
        if not os.path.exists(path):
            raise ConfigError(f"{text!r} does not exist" + f", nor does {path!r}" * bool(path))
        if not (ranges := step_ranges(steps)):
            raise ConfigError(f"{text!r} names no steps after its @")
        return cls(text, Path(path), ranges)

    def admits(self, step: int | None) -> bool:
        return not self.steps or (step is not None and any(first <= step <= last for first, last in self.steps))


class Gate(msgspec.Struct):
    limit_share: float
    passed: bool
    why: str


def diff_selections(
    sides: tuple[Selection, Selection],
    config: Config,
    fail_over: Fraction | None,
    as_json: bool,
    top: int,
    jobs: int | None,
) -> bool:
    """Returns whether all went well."""
    found = [sources_or_finals([side.path]) for side in sides]
    if not all(sources for sources, _ in found):
        return False
    work = [(place, source) for place, (sources, _) in enumerate(found) for source in sources]
    ranks: tuple[Ranks, Ranks] = {}, {}
    all_well = all(all_found for _, all_found in found)
    with map_in_order(partial(_read, sides, config), work, jobs) as results:
        for (place, source), result in zip(work, results, strict=True):
            if isinstance(result, OSError):
                say(f"error: {source.folder}: {describe(result)}")
                all_well = False
            else:
                merge_ranks(ranks[place], result[0])
                all_well &= result[1].tell()
    comparison = compare(*(list(each.values()) for each in ranks))
    for name, side, each in zip("AB", sides, ranks, strict=True):
        if len(runs := sorted({place.run for place in each})) > 1:
            comparison.notes.append(f"{name} is the mean of {len(runs)} runs: {', '.join(runs)}.")
        if not each:
            say(f"error: {side.text}: it has {'none of those steps' if side.steps else 'no steps'}")
            all_well = False
    gate = None if fail_over is None else _judge(comparison, fail_over)
    _show(comparison, sides, gate, as_json, top)
    return all_well and (gate is None or gate.passed)


def _read(sides: tuple[Selection, Selection], config: Config, work: tuple[int, Source]) -> tuple[Ranks, Verdict]:
    side, analysis = sides[work[0]], Analysis(work[1], config.changed(steps=()), keep_links=True)
    totals = CaptureTotals(analysis.reading, measure_work)
    for finished in analysis.finished():
        # A first step that was asked for by its number counts like any other.
        totals.add(finished._replace(is_first=finished.is_first and not side.steps), side.admits(finished.step.step))
    check_final(analysis)
    return totals.ranks(), verdict_on(analysis)


def _judge(comparison: Comparison, percent: Fraction) -> Gate:
    limit, step = float(percent / 100), comparison.step
    if step is None or comparison.unfit_for_gate:
        return Gate(limit, False, f"it cannot be told whether B is slower: {comparison.unfit_for_gate}")
    fails = step.change_ns > 0 and step.change_ns * 100 >= percent * step.a_ns
    how = f"{abs(step.change_ns) / max(1, step.a_ns):.2%} {'slower' if step.change_ns > 0 else 'faster'}"
    why = f"B is {how if step.change_ns else 'no slower'}, and the limit is {float(percent):g}%"
    return Gate(limit, not fails, why + ". That change is within the noise" * (fails and step.beyond_noise is False))


def _show(
    comparison: Comparison, sides: tuple[Selection, Selection], gate: Gate | None, as_json: bool, top: int
) -> None:
    paths = [text_of(side.text) for side in sides]
    if as_json:
        view = msgspec.to_builtins(comparison) | {"gate": gate}
        view["a"]["path"], view["b"]["path"] = paths
        click.echo(msgspec.json.encode(view))
    else:
        from .diff_report import print_comparison

        print_comparison(comparison, paths, top)
    if gate:
        say(f"{'passed' if gate.passed else 'failed'}: {gate.why}")
