"""When the records in a piece of a slice were written, found without decoding them."""

import re
from typing import Any

import numpy as np

from ...columns.rows import NO_TIME, Array
from .reader import ProfReader
from .records import HOST_MAGIC, host_layout, layout
from .task_log import MAGIC as DEVICE_MAGIC

# A span is written when it ends. Device records have 32 or 64 bytes, and those of 64 have no magic in the second half.
_HOST_LAYOUTS = {
    "api_event": host_layout(40, end=(24, "<i8")),
    "compact": host_layout(64, end=(16, "<i8")),
    "additional": host_layout(256, end=(16, "<i8")),
}
_DEVICE_LAYOUT = layout(32, magic=(2, "<u2"), time=(8, "<i8"), end=(8, "<i8"))
NEIGHBOURS = 8


def record_times(prof: ProfReader | None, file: re.Match[str], data: bytes) -> tuple[Array, Array]:
    """Each record's offset in `data`, and the Unix time by which it was written. Both rise.

    They are empty for a file that has no such records, or no clock.
    """
    if prof is None or file["done"] or file["log"] == "ts_track":
        control = None
    elif file["log"]:
        control, dtype, magic = prof.device_controls.get(int(file["device"] or -1)), _DEVICE_LAYOUT, DEVICE_MAGIC
    else:
        control, dtype, magic = prof.host_control, _HOST_LAYOUTS[file["kind"].lower().partition(".")[0]], HOST_MAGIC
    if not (control and control.clock):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    first, records = _aligned(data, dtype, magic)
    ticks = np.maximum(records["time"], records["end"])
    sound = np.flatnonzero((records["magic"] == magic) & control.clock.plausible(ticks))
    return first + sound * dtype.itemsize, _rising(control.clock.to_ns(ticks[sound]))


def _aligned(data: bytes, dtype: np.dtype[Any], magic: int) -> tuple[int, Array]:
    """The first whole record's offset, and the records. A piece may begin in the middle of one."""

    def records_from(offset: int) -> Array:
        return np.frombuffer(data, dtype, (len(data) - offset) // dtype.itemsize, offset)

    assert dtype.fields
    head = data[: NEIGHBOURS * dtype.itemsize]
    found = re.finditer(b"(?=%b)" % re.escape(magic.to_bytes(2, "little")), head)
    offsets = {(each.start() - dtype.fields["magic"][1]) % dtype.itemsize for each in found}
    fitting = sorted(offset for offset in offsets if offset <= len(data))
    first = max(fitting, key=lambda offset: int((records_from(offset)["magic"] == magic).sum()), default=0)
    return first, records_from(first)


def _rising(times: Array) -> Array:
    """A time that is later than all of the next few is damaged, and must not hold back the records behind it."""
    following = np.full(len(times), NO_TIME)
    for distance in range(1, NEIGHBOURS + 1):
        np.maximum(following[:-distance], times[distance:], out=following[:-distance])
    following[-1:] = times[-1:]
    return np.maximum.accumulate(np.minimum(times, following))
