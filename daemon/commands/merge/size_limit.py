"""Which steps and layers go into the trace, so that a viewer can still open it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from ....exporters.merged.trace import DETAILS
from ....exporters.writing.output import Options
from ....stream.columns.rows import pick
from ...system.disk import MB
from .windows import Recording

PIECES = 100  # of a window without steps


class _Piece(NamedTuple):
    """A step, or some of the time of a window that has none. Times count from the window's `_origin`."""

    ranks: int
    window: int
    number: int | None
    start: int
    end: int
    bytes: dict[str, float]


class Choice(NamedTuple):
    windows: list[list[Recording]]  # without what has none of the chosen steps
    detail: str
    notes: list[str]


def choose(windows: Sequence[list[Recording]], options: Options, detail: str | None) -> Choice:
    """Steps that were asked for all stay, and layers give way. Otherwise later steps give way first."""
    pieces = [piece for place, window in enumerate(windows) for piece in _pieces(place, window, options)]
    pieces.sort(key=lambda piece: -piece.ranks)
    limit, notes = options.max_trace_bytes, []
    needed = pieces if options.steps else pieces[:1]
    advice = f"to keep the trace near {limit / MB:g} MB (--max-trace-mb)"
    if detail is None:
        detail = next((name for name in DETAILS if sum(piece.bytes[name] for piece in needed) <= limit), "collectives")
        if detail != "all":
            left = "the host's layers are" if detail == "device" else "all layers but the collectives are"
            notes.append(f"{left} left out {advice}; choose with --layers")
    fitting = sum(1 for _ in takewhile(lambda size: size <= limit, accumulate(each.bytes[detail] for each in pieces)))
    chosen = pieces[: max(fitting, len(needed))]
    if len(chosen) < len(pieces):
        notes.append(f"{_amount(chosen, pieces)} merged {advice}; choose steps with --steps")
    by_window = defaultdict(list)
    for piece in chosen:
        by_window[piece.window].append(piece)
    is_all = len(chosen) == len(pieces) and not options.steps
    kept = [_apply(windows[place], own, is_all) for place, own in sorted(by_window.items())]
    names = {each.name for window in kept for each in window}
    if kept and (lacking := sorted({each.name for window in windows for each in window} - names)):
        notes.append(f"left out, having none of the chosen steps: {', '.join(lacking)}")
    return Choice(kept, detail, notes)


def _amount(chosen: Sequence[_Piece], pieces: Sequence[_Piece]) -> str:
    if all(piece.number is not None for piece in pieces):
        return f"only {len(chosen):,} of {len(pieces):,} steps {'is' if len(chosen) == 1 else 'are'}"
    took, total = (sum(piece.end - piece.start for piece in each) for each in (chosen, pieces))
    return f"only {took / max(1, total):.0%} of the recorded time is"


def _origin(recording: Recording) -> int:
    """Clocks without a date have nothing in common but that their captures began at about the same time."""
    return 0 if recording.survey.is_dated else recording.survey.extent[0]


def _pieces(place: int, window: Sequence[Recording], options: Options) -> Iterator[_Piece]:
    sizes: defaultdict[int, Counter[str]] = defaultdict(Counter)
    spans: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for each in window:
        steps = each.survey.steps
        for index in np.flatnonzero(options.steps.mask(steps["number"])).tolist():
            number, share = int(steps["number"][index]), float(each.survey.shares[index])
            sizes[number].update({name: round(size * share) for name, size in each.survey.bytes.items()})
            spans[number].append((int(steps["start"][index]) - _origin(each), int(steps["end"][index]) - _origin(each)))
    unmarked = [each for each in window if not len(each.survey.steps)]
    extents = [(each.survey.extent[0] - _origin(each), each.survey.extent[1] - _origin(each)) for each in unmarked]

    def piece(number: int | None, ranks: int, start: int, end: int, size: Counter[str]) -> _Piece:
        total = {name: float(size[name]) for name in DETAILS}
        for each, (first, last) in zip(unmarked, extents, strict=True):
            if (overlap := min(end, last) - max(start, first)) > 0:
                ranks += 1
                for name in DETAILS:
                    total[name] += each.survey.bytes[name] * overlap / (last - first)
        return _Piece(ranks, place, number, start, end, total)

    for number, own in sorted(spans.items()):
        yield piece(number, len(own), min(start for start, _ in own), max(end for _, end in own), sizes[number])
    if len(unmarked) == len(window) and not options.steps:
        first, last = min(start for start, _ in extents), max(end for _, end in extents) + 1
        for start, end in pairwise(first + (last - first) * edge // PIECES for edge in range(PIECES + 1)):
            yield piece(None, 0, start, end, Counter())


def _apply(window: Sequence[Recording], pieces: Sequence[_Piece], is_all: bool) -> list[Recording]:
    numbers = [piece.number for piece in pieces if piece.number is not None]
    start, end = min(piece.start for piece in pieces), max(piece.end for piece in pieces)
    kept = []
    for each in window:
        steps = pick(each.survey.steps, np.isin(each.survey.steps["number"], numbers))
        each.steps = tuple(steps["number"].tolist())
        if len(steps):
            span = int(steps["mark_start"].min()), int(steps["end"].max()) + 1
            # Marks in ticks with no anchor are not on the trace's clock.
            span = span if span[0] < each.survey.extent[1] and each.survey.extent[0] < span[1] else each.survey.extent
        elif len(each.survey.steps):
            continue
        else:
            span = (
                max(start + _origin(each), each.survey.extent[0]),
                min(end + _origin(each), each.survey.extent[1] + 1),
            )
        each.span = None if is_all else span
        if is_all or span[0] < span[1]:
            kept.append(each)
    return kept
