"""The memory tables of the frameworks' analysis, and of msprof's. Their headers tell them apart."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import compress

import numpy as np

from ...columns.rows import NEVER, Array, pick
from ...store.memory_tables import (
    ALLOCATION,
    CPU,
    GE_PREFIX,
    KB,
    MB,
    MINDSPORE_MB,
    MODULE,
    RECORD,
    TOTALS,
    UNKNOWN,
    Pool,
    blank,
)
from ..common.csv_text import MISSING, Csv, Rows
from ..file_format import File, Target
from .components import assign_pools

_DEVICE = re.compile(r"(?:NPU: *)?([0-9]{1,4})(?:\.0*)?", re.IGNORECASE)
_TIME = "Timestamp(us)"
_RESERVED = "Total Reserved(MB)", "Total Reserved(KB)"


def read_allocations(target: Target, files: list[File]) -> Iterator[None]:
    for rows in _batches(target, files, "Name", "Size(KB)", "Allocation Time(us)"):
        found, names = blank(ALLOCATION, len(rows)), rows.texts("Name")
        is_msprof = rows.has("Allocation Total Allocated(KB)")
        found["pool"] = [Pool.GE if is_msprof or name.startswith(GE_PREFIX) else Pool.FRAMEWORK for name in names]
        found["name"] = _interned(target, [name.removeprefix(GE_PREFIX) for name in names])
        # Early releases of torch_npu list the release of what was allocated before recording began.
        moments = zip(rows.texts("Allocation Time(us)"), rows.texts("Release Time(us)"), strict=True)
        rows.sound &= [bool(allocated or not released) for allocated, released in moments]
        found["start"] = _times(rows, "Allocation Time(us)")
        found["end"], found["active_end"] = _ends(rows, found["start"], ""), _ends(rows, found["start"], "Active ")
        found["size"] = _bytes(rows, "Size")
        for total in TOTALS:
            found[total] = _bytes(rows, f"Allocation Total {total.title()}")
            found[f"end_{total}"] = _bytes(rows, f"Release Total {total.title()}")
        # msprof writes zeros for a release that never came.
        kept = (found["pool"] == Pool.GE) & (found["end"] == found["start"]) & (found["end_reserved"] <= 0)
        found["end"][kept], found["end_allocated"][kept], found["end_reserved"][kept] = NEVER, UNKNOWN, UNKNOWN
        found["stream"], found["device"] = rows.integers("Stream Ptr", missing=UNKNOWN), _devices(rows)
        target.store.memory.add_allocations(target.format, pick(found, rows.sound))
        yield


def read_records(target: Target, files: list[File]) -> Iterator[None]:
    """memory_record, and npu_mem with the driver's samples."""
    for rows in _batches(target, files, ("Component", "event"), _TIME, (*_RESERVED, "memory(KB)")):
        found = blank(RECORD, len(rows))
        is_mindspore = rows.has("Total Active(MB)") and not rows.has("Stream Ptr")
        if is_mindspore:
            target.staging.framework = target.staging.framework or "mindspore"
        found["name"], found["start"] = _interned(target, rows.texts("Component", "event")), _times(rows, _TIME)
        for total in TOTALS:
            found[total] = _bytes(rows, f"Total {total.title()}", MINDSPORE_MB if is_mindspore else MB)
        if rows.has("memory(KB)"):
            found["reserved"] = _bytes(rows, "memory")
        found["stream"], found["device"] = rows.integers("Stream Ptr", missing=UNKNOWN), _devices(rows)
        is_own = assign_pools(found, target.store.strings)
        # MindSpore writes its rank in place of the device.
        found["is_local"] = (is_mindspore & (found["pool"] != Pool.GE)) | (found["device"] == UNKNOWN)
        target.store.memory.add_records(target.format, pick(found, rows.sound & is_own))
        yield


def read_modules(target: Target, files: list[File]) -> Iterator[None]:
    numbers: dict[str, int] = {}  # the tables have none, but are in their order
    for rows in _batches(target, files, "Component", _TIME, _RESERVED):
        found, names = blank(MODULE, len(rows)), rows.texts("Component")
        found["name"] = _interned(target, names)
        found["module"] = [numbers.setdefault(name, len(numbers)) for name in names]
        found["start"], found["reserved"] = _times(rows, _TIME), _bytes(rows, "Total Reserved")
        found["device"] = _devices(rows)
        target.store.memory.add_modules(target.format, pick(found, rows.sound))
        yield


def _batches(target: Target, files: list[File], *required: str | tuple[str, ...]) -> Iterator[Rows]:
    for file in files:
        yield from Csv(target, file, *required)


def _interned(target: Target, texts: list[str]) -> list[int]:
    return list(map(cache(target.store.strings.intern), texts))


def _times(rows: Rows, column: str) -> Array:
    times = rows.times(column)
    rows.reject(times < 0, f"{column} is negative")
    return times


def _ends(rows: Rows, start: Array, kind: str) -> Array:
    """The duration is the more exact: MindSpore's times have passed through a float."""
    durations_us = rows.floats(f"{kind}Duration(us)")
    is_stated = np.abs(durations_us) < NEVER / 1000
    ends = start + np.rint(np.where(is_stated, durations_us, 0) * 1000).astype(np.int64)
    ends[~is_stated] = NEVER
    release = f"{kind}Release Time(us)"
    if not MISSING.issuperset(compress(rows.texts(release), ~is_stated)):
        ends = np.where(is_stated, ends, rows.integers(release, scale=1000))
    return np.where(ends >= start, np.minimum(ends, NEVER), NEVER)


def _bytes(rows: Rows, amount: str, megabyte: int = MB) -> Array:
    column, unit = (f"{amount}(KB)", KB) if rows.has(f"{amount}(KB)") else (f"{amount}(MB)", megabyte)
    values = rows.floats(column)
    rows.reject(too_large := np.abs(values) >= NEVER / unit, f"{column} is too large to be an amount of memory")
    return np.where((values >= 0) & ~too_large, np.rint(np.clip(values, 0, NEVER / unit) * unit), UNKNOWN).astype(
        np.int64
    )


def _devices(rows: Rows) -> list[int]:
    return list(map(cache(_device), rows.texts("Device Type", "Device", "Device_id")))


def _device(text: str) -> int:
    return int(number[1]) if (number := _DEVICE.fullmatch(text)) else CPU if text.upper() == "CPU" else UNKNOWN
