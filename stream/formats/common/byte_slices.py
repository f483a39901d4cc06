"""Many pieces of one buffer at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...columns.joins import distinct_values
from ...columns.rows import Array

MAX_WORDS = 16  # longer slices are not compared
LEAST_SLICES = 512  # fewer are quicker one by one
_WORD = np.dtype("<u8")
_MASKS = (np.tri(MAX_WORDS * 8 + 1, MAX_WORDS * 8, -1, np.uint8) * 0xFF).view(_WORD)  # by length
_WEIGHTS = np.cumprod(np.full(MAX_WORDS, 0x9E3779B97F4A7C15, _WORD))


def unaligned(data: bytes, dtype: np.dtype[Any], positions: Array) -> Array:
    count = max(0, len(data) - dtype.itemsize + 1)
    found: Array = np.ndarray((count,), f"V{dtype.itemsize}", data, strides=(1,))[positions]
    return found.view(dtype)


def distinct_slices(data: bytes, starts: Array, ends: Array) -> tuple[Iterator[bytes], Array]:
    """The slices in order, less most repeats, and each slice's place among those."""
    like = np.arange(len(starts))
    short = np.flatnonzero((ends - starts <= MAX_WORDS * 8) & (starts + MAX_WORDS * 8 <= len(data)))
    if len(short) >= LEAST_SLICES:
        like[short] = short[_first_equal(data, starts[short], (ends - starts)[short])]
    is_first = like == np.arange(len(like))
    slices = map(data.__getitem__, map(slice, starts[is_first].tolist(), ends[is_first].tolist()))
    return slices, (np.cumsum(is_first) - 1)[like]


def _first_equal(data: bytes, starts: Array, lengths: Array) -> Array:
    """A hash proposes an earlier slice, and a comparison accepts it."""
    width, own = min(int(lengths.max()) // 8 + 1, MAX_WORDS), np.arange(len(starts))
    words = unaligned(data, np.dtype(f"V{width * 8}"), starts).view(_WORD).reshape(-1, width)
    words &= np.ascontiguousarray(_MASKS[:, :width]).take(lengths, axis=0)
    hashes = np.einsum("ij,j->i", words, _WEIGHTS[:width])
    hashes = (hashes ^ hashes >> 32) * _WEIGHTS[0] >> 48
    distinct, inverse = distinct_values(hashes)
    firsts = np.empty(len(distinct), np.intp)
    firsts[inverse[::-1]] = own[::-1]
    proposed = firsts[inverse]
    differs = lengths != lengths[proposed]
    differs[np.flatnonzero(words != words.take(proposed, axis=0)) // width] = True
    return np.where(differs, own, proposed)
