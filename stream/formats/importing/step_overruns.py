"""Finds work that seems to last through the whole of the next step. It needs no stream, which some tables lack."""

import numpy as np

from ...columns.joins import distinct_values
from ...columns.rows import NEVER, NO_TIME, Array, column_at, columns, join

# `first` and `last` are the starts of the step's first and last kernel.
_STEP = columns(i8="number kernels first last")


class StepOverruns:
    """A row's step is the one that its table states, or else the mark in which it was launched."""

    def __init__(self, mark_starts: Array) -> None:
        self._mark_starts = mark_starts
        self._parts: list[Array] = []

    def add_kernels(self, kernels: Array) -> None:
        numbers = self._steps_of(kernels)
        self._parts.append(_by_step(numbers, np.ones(len(numbers), np.int64), kernels["start"], kernels["start"]))

    def find(self, rows: Array) -> Array:
        """Which of the rows do. Call this after all kernels have been added."""
        if len(self._parts) != 1:
            parts = join(self._parts, _STEP)
            self._parts = [_by_step(parts["number"], parts["kernels"], parts["first"], parts["last"])]
        steps, numbers = self._parts[0], self._steps_of(rows)
        if len(steps) < 2:
            return np.zeros(len(rows), bool)
        own = steps["number"].searchsorted(numbers).clip(max=len(steps) - 1)
        following = np.where((numbers >= 0) & (steps["number"][own] == numbers) & (own + 1 < len(steps)), own + 1, -1)
        # A few kernels, as in the mark that stop() closes, may well run beside one of the step before.
        is_whole_step = column_at(steps, "kernels", following, 0) >= np.maximum(2, steps["kernels"][own] // 2)
        covers = (rows["start"] < steps["first"][following]) & (rows["end"] > steps["last"][following])
        found: Array = is_whole_step & covers
        return found

    def _steps_of(self, rows: Array) -> Array:
        if not len(self._mark_starts):
            return rows["step"]
        places: Array = self._mark_starts.searchsorted(rows["launch"], "right") - 1
        return places


def _by_step(numbers: Array, kernels: Array, first: Array, last: Array) -> Array:
    distinct, places = distinct_values(numbers)
    counts, earliest, latest = (np.full(len(distinct), start) for start in (0, NEVER, NO_TIME))
    np.add.at(counts, places, kernels)
    np.minimum.at(earliest, places, np.ascontiguousarray(first))
    np.maximum.at(latest, places, np.ascontiguousarray(last))
    steps = np.zeros(len(distinct), _STEP)
    steps["number"], steps["kernels"], steps["first"], steps["last"] = distinct, counts, earliest, latest
    return steps
