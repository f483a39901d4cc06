"""Splits a stream of fixed-size records, which may straddle pieces and slices."""

from typing import Any

import numpy as np

from ...columns.rows import Array, join, leading, pick
from ...store.clock import Clock
from ...store.problems import Damage
from ..common.slice_buffer import Inbox, Piece

HOST_MAGIC = 0x5A5A


def layout(size: int, /, **fields: tuple[int, Any]) -> np.dtype[Any]:
    """A record type from `name=(offset, type)`. It needs `magic` and `time` to be read by a RecordReader."""
    offsets, formats = zip(*fields.values(), strict=True)
    return np.dtype({"names": list(fields), "formats": list(formats), "offsets": list(offsets), "itemsize": size})


def host_layout(size: int, /, **fields: tuple[int, Any]) -> np.dtype[Any]:
    header = {"magic": (0, "<u2"), "level": (2, "<u2"), "type": (4, "<u4"), "thread": (8, "<u4"), "time": (16, "<i8")}
    return layout(size, **(header | fields))


class RecordReader:
    def __init__(self, inbox: Inbox, dtype: np.dtype[Any], magic: int = HOST_MAGIC) -> None:
        self.inbox = inbox
        self._dtype, self._magic = dtype, magic
        assert dtype.fields
        self._magic_offset: int = dtype.fields["magic"][1]
        self._carry = b""
        self._last = Piece("", 0, b"")
        self._searching = False
        self._skipped = 0  # since the last good record, to know where the next one is expected
        self._places: list[Array] = []

    def read(self, piece: Piece | None) -> Array:
        """The whole records so far. No piece means that the stream has ended."""
        if piece is None or piece.after_gap:
            if self._carry and not self._searching and piece is None:
                offset = max(0, self._last.offset + len(self._last.data) - len(self._carry))
                self._report(offset, Damage.TORN_TAIL, f"the stream ends {len(self._carry)} bytes into a record")
            self.inbox.skip(len(self._carry))
            self._carry, self._searching, self._skipped = b"", True, 0
            if piece is None:
                return np.zeros(0, self._dtype)
        data, size = self._carry + piece.data, self._dtype.itemsize
        self._last, base = piece, piece.offset - len(self._carry)
        runs, self._places, position = [], [], 0
        while True:
            if self._searching:
                position = self._search(data, position)
            count = (len(data) - position) // size
            if self._searching or not count:
                break
            records = np.frombuffer(data, self._dtype, count, position)
            good = leading(records["magic"] == self._magic)
            runs.append(records[:good])
            self._places.append(base + position + size * np.arange(good))
            position += good * size
            if good < count:
                cause = f"wrong magic {int(records['magic'][good]):#06x}, where {self._magic:#06x} belongs"
                self._report(max(0, base + position), Damage.BAD_MAGIC, cause)
                self._searching, self._skipped = True, 0
        self._carry = data[position:]
        self.inbox.skip(position - size * sum(map(len, runs)))
        return runs[0] if len(runs) == 1 else join(runs, self._dtype)

    def timely(self, records: Array, clock: Clock, exempt: Array | bool = False) -> Array:
        """What `read` just gave, less the exempt records and those whose time cannot be right."""
        sound = clock.plausible(records["time"])
        if not sound.all():
            offsets = np.concatenate(self._places)[~(sound | exempt)]
            self.inbox.report_bad_times(self._last.file, offsets, len(offsets) * self._dtype.itemsize)
        return pick(records, sound & ~np.asarray(exempt))

    def reject(self, wrong: Array, damage: Damage, cause: str) -> None:
        """Reports these of the records that `read` just gave."""
        if count := int(wrong.sum()):
            self._report(max(0, int(np.concatenate(self._places)[wrong.argmax()])), damage, cause, count)
            self.inbox.skip(count * self._dtype.itemsize)

    def _search(self, data: bytes, start: int) -> int:
        """Finds a magic where a record is expected, or else two of them one record apart."""
        magic, size = self._magic.to_bytes(2, "little"), self._dtype.itemsize
        at = start + self._magic_offset - 1
        while (at := data.find(magic, at + 1)) >= 0:
            position = at - self._magic_offset
            if (self._skipped + position - start) % size == 0 or data.startswith(magic, at + size):
                self._searching = False
                return position
            if at + size + len(magic) > len(data):
                break
        else:
            position = max(start, len(data) - self._magic_offset - 1)
        self._skipped += position - start
        return position

    def _report(self, offset: int, damage: Damage, cause: str, count: int = 1) -> None:
        self.inbox.problems.report(self._last.file, offset, self.inbox.format, damage, cause, count)
