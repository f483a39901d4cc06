"""Counts and times of runs by name, added up a batch at a time."""

from collections.abc import Callable, Generator, Hashable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from ....stream.columns.rows import NEVER, Array

K = TypeVar("K", bound=Hashable)


class Total(NamedTuple):
    runs: int
    ns: int
    shortest: int
    longest: int

    def merged(self, other: "Total") -> "Total":
        extremes = min(self.shortest, other.shortest), max(self.longest, other.longest)
        return Total(self.runs + other.runs, self.ns + other.ns, *extremes)

    def time(self, unit: int) -> float:
        return self.ns / unit

    def mean(self, unit: int) -> float:
        return round(self.ns / self.runs / unit, 9)

    def share(self, whole_ns: int) -> float:
        return self.ns / whole_ns if whole_ns else 0


NOTHING = Total(0, 0, NEVER, 0)


def regroup(totals: Iterable[tuple[K, Total]]) -> dict[K, Total]:
    merged: dict[K, Total] = {}
    for key, total in totals:
        merged[key] = merged[key].merged(total) if key in merged else total
    return merged


def add_up(
    batches: Iterable[Array], columns: tuple[str, str], key: Callable[[int, int], K]
) -> Generator[None, None, dict[K, Total]]:
    """By `key` of two 32-bit columns, in the order in which each first ended. `key` sees each distinct pair once."""
    pairs, sums = np.zeros(0, np.uint64), np.zeros((5, 0), np.int64)
    for rows in batches:
        own = rows[columns[0]].astype(np.uint64) << np.uint64(32) | rows[columns[1]]
        places = pairs.searchsorted(own)
        if (is_new := (places == len(pairs)) | (np.append(pairs, np.uint64(0))[places] != own)).any():
            new = np.unique(own[is_new])
            gaps = pairs.searchsorted(new)
            pairs = np.insert(pairs, gaps, new)
            sums = np.insert(sums, gaps, np.tile([*NOTHING, NEVER], (len(new), 1)).T, axis=1)
            places = pairs.searchsorted(own)
        durations = rows["end"] - rows["start"]
        sums[0] += np.bincount(places, minlength=len(pairs))
        for place, fold in enumerate((np.add, np.minimum, np.maximum), 1):
            fold.at(sums[place], places, durations)
        np.minimum.at(sums[4], places, rows["end"])
        yield
    order = np.argsort(sums[4], kind="stable")
    found = zip(pairs[order].tolist(), sums[:4, order].T.tolist(), strict=True)
    return regroup((key(pair >> 32, pair & 0xFFFFFFFF), Total(*figures)) for pair, figures in found)
