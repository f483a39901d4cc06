"""Sorts more rows than fit in memory: sorted runs go to the spool, and are merged one range of keys at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from .rows import NEVER, NO_TIME, Array, join
from .scratch import Spool

RUN_BYTES = 8 << 20
SAMPLE_ROWS = 256  # one key in so many stays in memory
BATCH_ROWS = 16_384


class Sorter:
    """Rows with equal keys keep the order in which they were added, and come in one batch.

    Of each key, only the first `most_equal` rows are given. `dropped` counts the others in the latest pass.
    """

    def __init__(self, spool: Spool, dtype: np.dtype[Any], key: str = "start", most_equal: int = NEVER) -> None:
        self.dtype = dtype
        self.dropped = 0
        self._key, self._most_equal = key, most_equal
        self._file = spool()
        self._waiting: list[Array] = []
        self._rows = self._written = 0
        self._runs: list[tuple[int, int, Array]] = []  # each one's first row, its end, and its samples

    def __len__(self) -> int:
        return self._rows

    def add(self, rows: Array) -> None:
        self._waiting.append(rows)
        self._rows += len(rows)
        if (self._rows - self._written) * self.dtype.itemsize >= RUN_BYTES:
            self._write_run()

    def batches(self, split_equal: bool = False) -> Iterator[Array]:
        """With `split_equal`, a key that has very many rows comes in several batches."""
        self._write_run()
        samples = np.sort(np.concatenate([np.zeros(0, np.int64), *(samples for _, _, samples in self._runs)]))
        stride, self.dropped = BATCH_ROWS // SAMPLE_ROWS, 0
        for low, high in pairwise([NO_TIME * 2, *dict.fromkeys(samples[stride::stride].tolist()), NEVER * 2 - 1]):
            if split_equal and samples.searchsorted(low, "right") - samples.searchsorted(low) > stride:
                yield from (self._sorted([part]) for part in self._parts(low, low + 1))
                low += 1
            if parts := list(self._parts(low, high)):
                yield self._sorted(parts)

    def _parts(self, low: int, high: int) -> Iterator[Array]:
        # A key with more rows than a batch is among the bounds, so only `low` can have too many.
        allowed = self._most_equal
        for run in self._runs:
            rows = self._read(*run, low, high)
            equal = int(rows[self._key].searchsorted(low, "right")) if len(rows) else 0
            if equal > allowed:
                rows = join((rows[:allowed], rows[equal:]), self.dtype)
                self.dropped += equal - allowed
            allowed = max(0, allowed - equal)
            if len(rows):
                yield rows

    def _sorted(self, parts: list[Array]) -> Array:
        rows = join(parts, self.dtype)
        keys = rows[self._key]
        return rows if (keys[1:] >= keys[:-1]).all() else rows.take(np.argsort(keys, kind="stable"))

    def _write_run(self) -> None:
        rows, self._waiting = self._sorted(self._waiting), []
        if len(rows):
            self._file.seek(self._written * self.dtype.itemsize)
            self._file.write(rows.view(np.uint8).data)
            self._runs.append(
                (self._written, self._rows, np.append(rows[self._key][::SAMPLE_ROWS], rows[self._key][-1]))
            )
            self._written = self._rows

    def _read(self, first: int, stop: int, samples: Array, low: int, high: int) -> Array:
        if samples[0] >= high or samples[-1] < low:
            return np.zeros(0, self.dtype)
        before, after = samples.searchsorted((low, high)).tolist()
        first, stop = first + max(0, before - 1) * SAMPLE_ROWS, min(stop, first + after * SAMPLE_ROWS)
        self._file.seek(first * self.dtype.itemsize)
        rows = np.frombuffer(self._file.read((stop - first) * self.dtype.itemsize), self.dtype)
        return rows[slice(*rows[self._key].searchsorted((low, high)))]
