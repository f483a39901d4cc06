"""What a device was doing over time. Steps, the trace and the vendor's tables all start from these sets."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..columns.intervals import Intervals
from ..columns.rows import NO_TIME, Array, TaskFlag, computes, flagged, pick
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


def occupancy(timeline: Timeline, low: int, high: int, vendor_view: bool = False) -> Iterator[Occupancy]:
    """In the vendor's view, a kernel that communicates is computing, and one with no host record is not."""
    for first, last in slices(low, high, timeline.tasks, timeline.collectives):
        tasks, collectives = timeline.tasks.between(first, last), timeline.collectives.between(first, last)
        collective = _covered(collectives, first, last)
        if vendor_view:
            is_compute = flagged(tasks, TaskFlag.COMPUTE) & ~flagged(tasks, TaskFlag.UNNAMED)
        else:
            is_compute = computes(tasks)
            collective = collective.union(_covered(tasks, first, last, flagged(tasks, TaskFlag.COMMUNICATES)))
        starts_here = (tasks["start"] >= first) & (tasks["start"] < last)
        yield Occupancy(
            low=first,
            high=last,
            compute=_covered(tasks, first, last, is_compute),
            pipeline=_covered(collectives, first, last, flagged(collectives, TaskFlag.BUBBLE)),
            collective=collective,
            waits=_covered(tasks, first, last, flagged(tasks, TaskFlag.UNEXPLAINED_WAIT)),
            unlaunched=pick(tasks, is_compute & (tasks["launch"] == NO_TIME) & starts_here),
        )


def _covered(rows: Array, low: int, high: int, chosen: Array | slice = slice(None)) -> Intervals:
    return Intervals.covering(rows["start"][chosen].clip(low, high), rows["end"][chosen].clip(low, high))


def phases(timeline: Timeline, starts: Array, ends: Array) -> Phases:
    edges = np.concatenate((starts, ends))
    totals = np.zeros((7, len(edges)), np.int64)
    for piece in occupancy(timeline, int(edges.min()), int(edges.max())):
        busy = piece.compute.union(piece.collective)
        sets = piece.compute, piece.compute.union(piece.pipeline), busy, piece.collective, busy.union(piece.waits)
        totals[:5] += [each.length_before(edges) for each in sets]
        kernels = piece.unlaunched, pick(piece.unlaunched, flagged(piece.unlaunched, TaskFlag.UNNAMED))
        totals[5:] += [np.sort(each["start"]).searchsorted(edges) for each in kernels]
    in_windows = totals[:, len(starts) :] - totals[:, : len(starts)]
    compute, compute_or_pipeline, busy_ns, collective, busy_or_waiting, unlaunched, unnamed = in_windows
    return Phases(
        compute=compute,
        communication=busy_ns - compute_or_pipeline,
        bubble=compute_or_pipeline - compute,
        overlapped=compute + collective - busy_ns,
        unexplained=busy_or_waiting - busy_ns,
        unlaunched=unlaunched,
        unnamed=unnamed,
    )
