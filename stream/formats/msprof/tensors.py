"""A kernel's shapes, data types and formats."""

from functools import lru_cache
from itertools import takewhile

import numpy as np

from ...columns.joins import groups, map_distinct
from ...columns.rows import UNSET, Array
from ...columns.strings import Strings
from .vocabulary import DATA_TYPES, FORMATS, spell

ENTRY = 11  # words: direction, format, data type and 8 dimensions
CACHED_LISTS = 16_384


class Tensors:
    """A list of tensors is interned as lines of `direction shape type format`, so that lists join as texts do."""

    def __init__(self, strings: Strings) -> None:
        self._strings = strings
        self._intern_one = lru_cache(CACHED_LISTS)(self._spell)

    def intern(self, counts: Array, entries: Array) -> Array:
        identities = np.zeros(len(counts), np.uint32)
        for count, members in groups(np.minimum(counts, entries.shape[1])):
            if count:
                packed = entries[members, :count].reshape(len(members), -1).view(f"V{count * ENTRY * 4}")
                identities[members] = list(map(self._intern_one, packed[:, 0].tolist()))
        return identities

    def gather(self, owners: Array, lists: Array, owner_count: int) -> Array:
        """One list for each owner, joined from those of its records in their order."""
        joined = np.zeros(owner_count, np.uint32)
        order = np.argsort(owners, kind="stable")
        owners, lists = owners[order], lists[order]
        for position, members in groups(np.arange(len(owners)) - np.searchsorted(owners, owners)):
            own, more = owners[members], lists[members]
            joined[own] = map_distinct(self._extend, np.uint32, joined[own], more) if position else more
        return joined

    def columns(self, identity: int) -> dict[str, str]:
        tensors = [line.split(" ") for line in self._strings[identity].splitlines()]
        return {
            f"{side} {label}": ";".join(tensor[place] for tensor in chosen)
            for direction, side in (("0", "Input"), ("1", "Output"))
            if (chosen := [tensor for tensor in tensors if tensor[0] == direction])
            for place, label in enumerate(("Shapes", "Data Types", "Formats"), 1)
        }

    def _extend(self, first: int, second: int) -> int:
        return self._strings.intern(self._strings[first] + self._strings[second])

    def _spell(self, packed: bytes) -> int:
        lines = []
        for direction, format, data_type, *dimensions in np.frombuffer(packed, "<u4").reshape(-1, ENTRY).tolist():
            shape = ",".join(map(str, takewhile(bool, dimensions)))
            variant = format >> 8 & 0xFFFF if format != UNSET else 0
            format_name = spell(FORMATS, format if format == UNSET else format & 0xFF) + f":{variant}" * bool(variant)
            lines.append(f"{direction} {shape} {spell(DATA_TYPES, data_type)} {format_name}\n")
        return self._strings.intern("".join(lines))
