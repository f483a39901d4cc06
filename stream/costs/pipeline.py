"""A pipeline's stages and microbatches, as far as the ranks' metadata and transfers give them."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import msgspec

from ..spikes.baseline import STEP
from .totals import Kind, Rank

MOST_STAGES = 256  # that are tried


class Shape(NamedTuple):
    stages: int | None = None
    microbatches: int | None = None


class Pipeline(msgspec.Struct):
    bubble_ns: int
    bubble_share: float
    stages: int | None
    microbatches: int | None
    ideal_share: float | None
    inferred: list[str]  # those of `stages` and `microbatches` that come from counting transfers


def pipeline_of(ranks: Sequence[Rank], given: Shape) -> Pipeline | None:
    """None if no rank has a bubble. The ranks all have phases."""
    bubble = fmean(rank.totals.mean(Kind.PHASE, "bubble") for rank in ranks)
    if not bubble:
        return None
    known = given._replace(stages=given.stages or max(rank.stages or 0 for rank in ranks) or None)
    fitting = _fitting(ranks, known)
    stages, microbatches = shape = Shape(
        *(
            stated or (values.pop() if len(values := {each[place] for each in fitting}) == 1 else None)
            for place, stated in enumerate(known)
        )
    )
    return Pipeline(
        round(bubble),
        bubble / fmean(rank.totals.mean(Kind.STEP, STEP) for rank in ranks),
        stages,
        microbatches,
        (stages - 1) / (microbatches + stages - 1) if stages and microbatches else None,
        [name for name, stated, value in zip(Shape._fields, known, shape, strict=True) if value and not stated],
    )


def _fitting(ranks: Sequence[Rank], known: Shape) -> list[Shape]:
    """The shapes under which every rank makes the transfers that it does."""
    seen = set()
    for rank in ranks:
        totals, types = rank.totals, rank.totals.sums[Kind.TRANSFER]
        if rank.stage is None or rank.flaws.unmarked or not types:
            continue
        count = sum(totals.calls(Kind.TRANSFER, name) for name in types)
        seen.add((rank.stage, round(count), any("sendrecv" in name.lower() for name in types)))
    if not seen:
        return []
    stage, count, is_paired = min(seen)
    shapes = []
    for stages in [known.stages] if known.stages else range(2, MOST_STAGES + 1):
        # Transfers grow with the microbatches, so a bisection finds the only number that can fit.
        place = bisect_left(range(1, count + 1), count, key=partial(_transfers, stage, is_paired, stages))
        microbatches = known.microbatches or place + 1
        if all(own < stages and _transfers(own, paired, stages, microbatches) == made for own, made, paired in seen):
            shapes.append(Shape(stages, microbatches))
    return shapes


def _transfers(stage: int, is_paired: bool, stages: int, microbatches: int) -> int:
    """A stage's in one step of the one-forward-one-backward schedule, which may pair a send with a receive."""
    has_previous, has_next = stage > 0, stage < stages - 1
    singles = 2 * microbatches * (has_previous + has_next)
    steady = max(0, microbatches - (stages - stage - 1))
    return singles - is_paired * (has_next * steady + has_previous * max(0, steady - 1))
