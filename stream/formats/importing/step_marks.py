"""Finds the step marks that have a bad time, and puts them back between their neighbours."""

from collections.abc import Callable

import numpy as np

from ...columns.rows import Array, pick
from ...store.store import Store
from ..staged_rows import StagedRows
from .bad_times import CaptureSpan, Fault, out_of_order, report

OVERLAP_SHARE, OVERLAP_NS = 0.02, 50_000  # real steps can overlap by the sum of these
GAP_SHARE = 0.02  # a shorter gap between two steps is not examined


def repair_marks(
    store: Store,
    span: CaptureSpan,
    staged: StagedRows,
    marks: Array,
    is_busy: Callable[[Array], Array] | None = None,
) -> tuple[Array, Array]:
    """Gives the marks, and which of them were repaired and so have estimated times.

    `is_busy` takes marks whose times are the gaps after them, and says in which of those the job went on working.
    """
    marks = marks.take(np.argsort(marks["number"], kind="stable"))
    faults = span.faults(marks)
    faults[(faults == Fault.NONE) & (marks["end"] == marks["start"])] = Fault.ZERO
    faults[(faults == Fault.NONE) & span.overruns(marks["start"], marks["end"])] = Fault.OVERRUN
    # Numbers that repeat, as in several windows, give no order to judge by.
    has_order = bool(np.diff(marks["number"]).all())
    if has_order:
        _find_misplaced(marks, faults)
        _find_overlaps(marks, faults)
        if is_busy:
            _find_gaps(marks, faults, is_busy)
    report(store, staged, "step", marks, faults)
    is_bad = faults != Fault.NONE
    if has_order and not is_bad.all():
        _estimate(marks, faults)
    else:
        marks, is_bad = pick(marks, ~is_bad), is_bad[~is_bad]
    order = np.argsort(marks["start"], kind="stable")
    return marks.take(order), is_bad[order]


def _find_misplaced(marks: Array, faults: Array) -> None:
    sound = np.flatnonzero(faults == Fault.NONE)
    misplaced = out_of_order(marks["start"][sound], marks["start"][sound])
    if not misplaced.all():
        faults[sound[misplaced]] = Fault.OUT_OF_ORDER


def _find_overlaps(marks: Array, faults: Array) -> None:
    sound = np.flatnonzero(faults == Fault.NONE)
    start, end = marks["start"][sound], marks["end"][sound]
    overlap, shorter = end[:-1] - start[1:], np.minimum((end - start)[:-1], (end - start)[1:])
    first = np.flatnonzero((start[:-1] <= start[1:]) & (overlap > OVERLAP_SHARE * shorter + OVERLAP_NS))
    # If the second of two marks was moved, it has left a gap behind it that is as long as the overlap.
    gap_behind = np.append(-overlap[1:], 0)[first]
    second_moved = np.abs(gap_behind - overlap[first]) < overlap[first] // 2
    faults[sound[first + second_moved]] = Fault.OVERLAPS


def _find_gaps(marks: Array, faults: Array, is_busy: Callable[[Array], Array]) -> None:
    """A framework opens the next mark as it closes one, so work between two marks shows a bad time.

    A program that sets marks of its own may work between them, but then it does so after most steps.
    """
    is_sound = faults == Fault.NONE
    before = np.flatnonzero(is_sound[:-1] & is_sound[1:] & (np.diff(marks["number"]) == 1))
    lengths = marks["end"][before] - marks["start"][before]
    has_gap = marks["start"][before + 1] - marks["end"][before] > GAP_SHARE * lengths + OVERLAP_NS
    if 0 < 2 * has_gap.sum() <= len(before):
        before = before[has_gap]
        gaps = marks.take(before)
        gaps["start"], gaps["end"] = gaps["end"].copy(), marks["start"][before + 1]
        faults[before[is_busy(gaps)]] = Fault.ENDS_EARLY


def _estimate(marks: Array, faults: Array) -> None:
    """Each run of bad marks shares the time between its neighbours, but no mark gets more than the usual length."""
    sound = np.flatnonzero(faults == Fault.NONE)
    usual = int(np.median(marks["end"][sound] - marks["start"][sound]))
    edges = np.concatenate(([-1], sound, [len(marks)]))
    for run in np.flatnonzero(np.diff(edges) > 1).tolist():
        before, after = int(edges[run]), int(edges[run + 1])
        bad, count = marks[before + 1 : after], after - before - 1
        low = int(marks["end"][before]) if before >= 0 else int(marks["start"][after]) - count * usual
        high = int(marks["start"][after]) if after < len(marks) else low + count * usual
        length = max(1, min(usual, (high - low) // count))
        starts = low + length * np.arange(count)
        # Steps on a device have pauses between them, so a start that fits is better than the estimate.
        fits = (faults[before + 1 : after] >= Fault.NO_END) & (bad["start"] >= low) & (bad["start"] + length <= high)
        bad["start"] = np.where(fits & (count == 1), bad["start"], starts)
        bad["end"] = bad["start"] + length
