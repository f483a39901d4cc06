"""For each device of each capture: its clock, and its part in the waiting."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

import msgspec
import numpy as np

from ...stream.columns.joins import groups
from ...stream.columns.rows import Array

# A rank is called slow if its own delay is this share of the merged time, and stands out from the others'.
SLOW_SHARE, SLOW_MEDIANS, SLOW_OF_WORST = 0.02, 3, 0.5


class RankSummary(msgspec.Struct, kw_only=True):
    """What is unknown is None."""

    name: str  # as in the trace
    rank: int | None
    device: int | None
    worker: str | None
    run: str
    path: str
    window: int
    steps: list[int]
    duration_ns: int
    reference: str | None = None  # whose clock its times are on
    offset_ns: int | None = None
    drift_ppm: float | None = None
    error_ns: int | None = None
    unaligned: str | None = None  # why
    collectives: int = 0
    shared: int = 0  # those of them that were found on another rank. The rest of the figures are of these
    came_last: int | None = None
    wait_ns: int | None = None
    transfer_ns: int | None = None
    caused_wait_ns: int | None = None
    own_delay_ns: int | None = None


def count_waits(summaries: Sequence[RankSummary], rows: Array, met: Array, chosen: Array) -> None:
    """Fills in the figures of each member, from the chosen places among the rows."""
    waits = np.bincount(met["meeting"], met["wait"], len(rows)).astype(np.int64)
    for member, within in groups(rows["member"][chosen]):
        summary, places = summaries[member], chosen[within]
        summary.collectives = len(places)
        if len(places := places[met["size"][places] > 1]):
            own = met.take(places)
            was_last = (own["last"] == places) & (own["is_certain"] > 0)
            summary.shared, summary.came_last = len(places), int(was_last.sum())
            summary.wait_ns = int(own["wait"].sum())
            summary.transfer_ns = int((rows["end"][places] - rows["start"][places]).sum()) - summary.wait_ns
            summary.caused_wait_ns = int(waits[own["meeting"][was_last]].sum())
            summary.own_delay_ns = int(own["own_delay"].sum())


def slow_ranks(summaries: Sequence[RankSummary]) -> list[str]:
    """Their names, the slowest first."""
    delays: Counter[str] = Counter()
    durations: Counter[str] = Counter()
    for each in summaries:
        if each.own_delay_ns is not None:
            delays[each.name] += each.own_delay_ns
            durations[each.name] += each.duration_ns
    ranked = delays.most_common()
    if len(ranked) < 2:
        return []
    floor = max(SLOW_MEDIANS * median(delay for _, delay in ranked[1:]), SLOW_OF_WORST * ranked[0][1])
    return [name for name, delay in ranked if delay > max(floor, SLOW_SHARE * durations[name])]
