"""Counts, sums and extremes of durations, by a label that is worked out once for each distinct row."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...stream.columns.joins import map_distinct
from ...stream.columns.rows import NEVER, Array

Label = tuple[str, str]


@dataclass
class Figures:
    count: int = 0
    total: int = 0
    squares: float = 0
    least: int = NEVER
    most: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def variance(self) -> float:
        return max(0, self.squares / self.count - self.mean**2)


class Statistics:
    def __init__(self) -> None:
        self.by_label: dict[Label, Figures] = defaultdict(Figures)

    def add(self, label: Callable[..., Label], keys: Sequence[Array], durations: Array) -> None:
        if not len(durations):
            return
        places: dict[Label, int] = {}
        place = map_distinct(lambda *key: places.setdefault(label(*key), len(places)), np.intp, *keys)
        totals, least, most = (
            np.zeros(len(places), np.int64),
            np.full(len(places), NEVER),
            np.zeros(len(places), np.int64),
        )
        for combine, into in ((np.add, totals), (np.minimum, least), (np.maximum, most)):
            combine.at(into, place, durations)
        columns = np.bincount(place), totals, np.bincount(place, durations.astype(float) ** 2), least, most
        for name, count, total, squares, low, high in zip(places, *(each.tolist() for each in columns), strict=True):
            own = self.by_label[name]
            own.count, own.total, own.squares = own.count + count, own.total + total, own.squares + squares
            own.least, own.most = min(own.least, low), max(own.most, high)
