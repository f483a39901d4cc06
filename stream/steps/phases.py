"""What a device was doing over time. Steps, the trace and the vendor's tables all start from these sets."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..columns.intervals import Intervals
from ..columns.rows import NO_TIME, Array, TaskFlag, flagged, pick
from ..columns.table import slices
from ..store.store import Timeline


class Occupancy(NamedTuple):
    """A piece of a device's time, and the sets clipped to it."""

    low: int
    high: int
    compute: Intervals
    pipeline: Intervals
    collective: Intervals  # the pipeline's transfers included
    waits: Intervals  # those that nothing explains
    unlaunched: Array  # the kernels that start here and have no launch


class Phases(NamedTuple):
    """Nanoseconds in each of several windows. `unlaunched` and `unnamed` count kernels."""

    compute: Array
    communication: Array
    bubble: Array
    overlapped: Array
    unexplained: Array  # the part of the free time that may be communication
    unlaunched: Array
    unnamed: Array


def occupancy(timeline: Timeline, low: int, high: int, unnamed: bool) -> Iterator[Occupancy]:
    """With `unnamed`, work on an AI core counts as computing even if the host has no record of it."""
    for first, last in slices(low, high, timeline.tasks, timeline.collectives):
        tasks, collectives = timeline.tasks.between(first, last), timeline.collectives.between(first, last)
        computes = flagged(tasks, TaskFlag.COMPUTE) & (unnamed | ~flagged(tasks, TaskFlag.UNNAMED))
        sets = (
            Intervals.covering(rows["start"][mask].clip(first, last), rows["end"][mask].clip(first, last))
            for rows, mask in (
                (tasks, computes),
                (collectives, flagged(collectives, TaskFlag.BUBBLE)),
                (collectives, np.ones(len(collectives), bool)),
                (tasks, flagged(tasks, TaskFlag.UNEXPLAINED_WAIT)),
            )
        )
        unlaunched = computes & (tasks["launch"] == NO_TIME) & (tasks["start"] >= first) & (tasks["start"] < last)
        yield Occupancy(first, last, next(sets), next(sets), next(sets), next(sets), pick(tasks, unlaunched))


def phases(timeline: Timeline, starts: Array, ends: Array) -> Phases:
    edges = np.concatenate((starts, ends))
    totals = np.zeros((7, len(edges)), np.int64)
    for piece in occupancy(timeline, int(edges.min()), int(edges.max()), unnamed=True):
        sets = piece.compute, piece.compute.union(piece.pipeline), piece.compute.union(piece.collective)
        totals[:5] += [each.length_before(edges) for each in (*sets, piece.collective, sets[2].union(piece.waits))]
        kernels = piece.unlaunched, pick(piece.unlaunched, flagged(piece.unlaunched, TaskFlag.UNNAMED))
        totals[5:] += [np.sort(each["start"]).searchsorted(edges) for each in kernels]
    compute, with_pipeline, busy, collective, waiting, *kernel_counts = (
        totals[:, len(starts) :] - totals[:, : len(starts)]
    )
    return Phases(
        compute,
        busy - with_pipeline,
        with_pipeline - compute,
        compute + collective - busy,
        waiting - busy,
        *kernel_counts,
    )
