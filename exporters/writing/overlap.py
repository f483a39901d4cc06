"""The vendor's Overlap Analysis: four tracks of whole intervals, in the device's own time."""

from collections.abc import Iterator

import numpy as np

from ...stream.columns.intervals import Intervals
from ...stream.columns.table import ALWAYS
from ...stream.steps.phases import occupancy
from ...stream.store.timeline import Timeline

TRACKS = COMPUTING, COMMUNICATION, EXPOSED, FREE = "Computing", "Communication", "Communication(Not Overlapped)", "Free"


def overlap_tracks(timeline: Timeline, span: tuple[int, int] = ALWAYS[0]) -> Iterator[tuple[str, Intervals]]:
    """Batches of each track, in time order."""
    low, high = max(timeline.bounds[0], span[0]), min(timeline.bounds[1], span[1])
    if low >= high:
        return
    unfinished = dict.fromkeys(TRACKS, Intervals(np.zeros(0, np.int64), np.zeros(0, np.int64)))
    for piece in occupancy(timeline, low, high, vendor_view=True):
        exposed = piece.compute.union(piece.collective.gaps(piece.low, piece.high)).gaps(piece.low, piece.high)
        free = piece.compute.union(piece.collective).gaps(piece.low, piece.high)
        for track, found in zip(TRACKS, (piece.compute, piece.collective, exposed, free), strict=True):
            start, end = found.union(unfinished[track])
            whole = len(end) if piece.high == high else int(end.searchsorted(piece.high))
            unfinished[track] = Intervals(start[whole:], end[whole:])
            if whole:
                yield track, Intervals(start[:whole], end[:whole])
