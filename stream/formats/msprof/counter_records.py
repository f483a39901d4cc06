"""ffts_profile.data and aicore.data: what a core counted while it ran a kernel, or one block of it."""

from collections.abc import Iterator

import numpy as np

from ...columns.rows import Array, columns, pick
from ...store.clock import Clock
from ...store.problems import Damage
from ..file_format import File, Target
from .late_files import records_of
from .records import layout
from .task_log import MAGIC, WHOLE, run_key, unpack_ids

MAX_EVENTS = 10
MAX_FREQUENCY_BYTES = 16 << 20

# `start` and `end` are both the moment at which counting ended, and `key` is the task's. A mix kernel runs on both
# kinds of core: `helps` marks the kind that it was not launched on.
_READING = columns(i8="start end key", f8="cycles duration", u1="on_vector helps")
READING = np.dtype(
    [*((name, _READING[name]) for name in _READING.names or ()), ("counts", "<f8", (MAX_EVENTS,))], align=True
)

_HEAD = {"head": (0, "<u2"), "magic": (2, "<u2")}
_TIMES = {"begin": (112, "<i8"), "time": (120, "<i8")}
_FFTS = layout(
    128,
    **_HEAD,
    **_TIMES,
    a=(4, "<u2"),
    b=(6, "<u2"),
    subtask_type=(16, "u1"),
    flags=(17, "u1"),
    context=(18, "<u2"),
    mode=(20, "<u2"),
    cycles=(32, "<u8"),
    counts=(48, ("<u8", 8)),
)
_V6 = layout(
    128,
    **_HEAD,
    **_TIMES,
    task=(4, "<u4"),
    cycles=(8, "<u8"),
    flags=(17, "u1"),
    core=(20, "u1"),
    counts=(32, ("<u8", MAX_EVENTS)),
)
_HWTS = layout(128, **_HEAD, task=(6, "<u2"), cycles=(16, "<u8"), counts=(32, ("<u8", 8)), stream=(96, "<u4"))
_CHANGE = layout(16, time=(0, "<i8"), mhz=(8, "<u4"))
_CHANGES = layout(888, count=(0, "<u4"), changes=(8, (_CHANGE, 55)))
_TASK, _BLOCK, _TASK_V6 = 40, 41, 42
_PLAIN_CUBE, _FFTS_PLUS = 0, 4
_AIC, _MIX_AIC, _MIX_AIV = 0, 6, 7
_OVERFLOW, _LEADS_V6 = 4, 1


def hwts_readings(target: Target, files: list[File]) -> Iterator[Array]:
    """These have no time."""
    for _, records in records_of(target, files, _HWTS, MAGIC):
        readings = _readings(records)
        readings["key"] = run_key(records["stream"] % 2048, records["task"])
        yield readings


def ffts_readings(target: Target, files: list[File], clock: Clock, wide: bool) -> Iterator[Array]:
    for reader, found in records_of(target, files, _FFTS, MAGIC):
        kind = found["head"] & 63
        wanted = (kind == _TASK) & (found["flags"] & _OVERFLOW == 0) | (kind == _BLOCK)
        records = reader.timely(found, clock, exempt=~wanted)
        readings = _timed(records, clock)
        is_block, mode, subtask = records["head"] & 63 == _BLOCK, records["mode"] >> 13, records["subtask_type"]
        is_subtask = mode == _FFTS_PLUS
        context = np.where(is_subtask, records["context"], WHOLE)
        readings["key"] = run_key(*unpack_ids(records["a"], records["b"], wide), context)
        led_by_vector = ~((mode == _PLAIN_CUBE) | is_subtask & ((subtask == _AIC) | (subtask == _MIX_AIC)))
        readings["on_vector"] = np.where(is_block, records["mode"] & 1, led_by_vector)
        readings["helps"] = helps = readings["on_vector"] != led_by_vector
        # The leading core's blocks are in its task's record already.
        yield pick(readings, ~is_block | helps & is_subtask & ((subtask == _MIX_AIC) | (subtask == _MIX_AIV)))


def v6_readings(target: Target, files: list[File], clock: Clock) -> Iterator[Array]:
    for reader, found in records_of(target, files, _V6, MAGIC):
        wanted = (found["head"] & 63 == _TASK_V6) & (found["flags"] & _OVERFLOW == 0)
        records = reader.timely(found, clock, exempt=~wanted)
        readings = _timed(records, clock)
        readings["key"] = run_key(0, records["task"])
        readings["on_vector"], readings["helps"] = records["core"] & 1, records["flags"] & _LEADS_V6 == 0
        readings["duration"] = (records["time"] - records["begin"].astype(float)) / (clock.mhz * 1e6) * 1e6
        yield readings


def frequency_changes(target: Target, files: list[File], clock: Clock) -> tuple[Array, Array]:
    """lpmFreqConv.data: when the cores changed their frequency, and to how many MHz."""
    data = b""
    for file in files:
        with file.open() as opened:
            data += opened.read(MAX_FREQUENCY_BYTES - len(data))
    count, rest = divmod(len(data), _CHANGES.itemsize)
    if len(data) == MAX_FREQUENCY_BYTES:
        cause = f"only the first {MAX_FREQUENCY_BYTES >> 20} MiB of frequency changes were read"
        target.report(files[-1].name, 0, cause, Damage.TOO_LARGE)
        target.skip(sum(file.size() for file in files) - len(data))
    elif rest:
        target.report(files[-1].name, 0, f"the stream ends {rest} bytes into a record", Damage.TORN_TAIL)
    target.skip(rest)
    records = np.frombuffer(data, _CHANGES, count)
    changes = records["changes"][np.arange(records["changes"].shape[1]) < records["count"][:, None]]
    # One zero means that the driver cannot tell.
    changes = changes[clock.plausible(changes["time"]) & changes["mhz"].all()]
    order = np.argsort(changes["time"], kind="stable")
    return clock.to_ns(changes["time"][order]), changes["mhz"][order]


def _readings(records: Array) -> Array:
    readings = np.zeros(len(records), READING)
    readings["cycles"] = records["cycles"]
    readings["counts"][:, : records["counts"].shape[1]] = records["counts"]
    return readings


def _timed(records: Array, clock: Clock) -> Array:
    readings = _readings(records)
    readings["start"] = readings["end"] = clock.to_ns(records["time"])
    return readings
