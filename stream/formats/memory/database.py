"""The memory tables of ascend_pytorch_profiler*.db and msprof_*.db."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...columns.joins import map_distinct
from ...columns.rows import NEVER, Array, pick
from ...store.memory_tables import ALLOCATION, EVENT, MODULE, RECORD, Action, Pool, blank, device_numbers
from ...store.problems import Damage
from ..common.sql import Tables
from ..file_format import Content, Target
from .components import MODULES, assign_pools, name_modules


def read_database(target: Target, tables: Tables) -> Iterator[None]:
    """The framework's tables come first, as they hold GE's rows too."""
    if target.contents & Content.OP_MEMORY:
        yield from _allocations(target, tables)
    if target.contents & Content.MEMORY_RECORDS:
        yield from _records(target, tables)
        yield from _samples(target, tables)
    if target.contents & (Content.OP_MEMORY | Content.MEMORY_RECORDS):
        yield from _ge_events(target, tables)
    if target.contents & Content.MODULE_MEMORY:
        yield from _modules(target, tables)


def _allocations(target: Target, tables: Tables) -> Iterator[None]:
    totals = {
        prefix + total.lower(): f"{moment}Total{total}"
        for prefix, moment in (("", "allocation"), ("end_", "release"))
        for total in ("Allocated", "Reserved", "Active")
    }
    times = {"start": "allocationTime", "end": "releaseTime", "active_end": "activeReleaseTime"}
    wanted = {"text": "name", "size": "size", "stream": "streamPtr", **times, **totals}
    for rows, found in _select(target, tables, "OP_MEMORY", ALLOCATION, wanted):
        rows["name"] = tables.interned(found["text"])
        rows["pool"] = np.where(rows["stream"] < 0, Pool.GE, Pool.FRAMEWORK)
        for end in ("end", "active_end"):
            rows[end][(rows[end] < rows["start"]) | (rows[end] > NEVER)] = NEVER
        target.store.memory.add_allocations("OP_MEMORY", rows)
        yield


def _records(target: Target, tables: Tables) -> Iterator[None]:
    totals = {"allocated": "totalAllocated", "reserved": "totalReserved", "active": "totalActive"}
    wanted = {"text": "component", "start": "timestamp", "stream": "streamPtr", **totals}
    for rows, found in _select(target, tables, "MEMORY_RECORD", RECORD, wanted):
        rows["name"] = tables.interned(found["text"])
        target.store.memory.add_records("MEMORY_RECORD", pick(rows, assign_pools(rows, target.store.strings)))
        yield


def _samples(target: Target, tables: Tables) -> Iterator[None]:
    wanted = {"text": "type", "start": "timestampNs", "reserved": "hbm", "ddr": "ddr"}
    for rows, found in _select(target, tables, "NPU_MEM", RECORD, wanted):
        rows["name"] = tables.interned(found["text"])
        rows["reserved"] += np.maximum(found["ddr"], 0)
        target.store.memory.add_records("NPU_MEM", pick(rows, assign_pools(rows, target.store.strings)))
        yield


def _ge_events(target: Target, tables: Tables) -> Iterator[None]:
    totals = {"allocated": "totalAllocate", "reserved": "totalReserve"}
    wanted = {"owner": "operatorName", "address": "addr", "kind": "type", "size": "size", "start": "timestampNs"}
    for rows, found in _select(target, tables, "NPU_OP_MEM", EVENT, wanted | totals):
        frees = map_distinct(lambda kind: tables.text(kind) == "release", bool, found["kind"])
        rows["name"], rows["pool"] = tables.interned(rows["owner"]), Pool.GE
        rows["action"] = np.where(frees, Action.FREE, Action.ALLOCATE)
        if target.contents & Content.OP_MEMORY:
            target.store.memory.add_events("NPU_OP_MEM", pick(rows, rows["size"] != 0))
        if target.contents & Content.MEMORY_RECORDS:
            target.store.memory.add_records("NPU_OP_MEM", rows)
        yield


def _modules(target: Target, tables: Tables) -> Iterator[None]:
    names = tables.enumeration("ENUM_MODULE") or dict(enumerate(MODULES))
    wanted = {"number": "moduleId", "start": "timestampNs", "reserved": "totalReserved"}
    for rows, found in _select(target, tables, "NPU_MODULE_MEM", MODULE, wanted):
        name_modules(rows, found["number"], names, target.store.strings)
        target.store.memory.add_modules("NPU_MODULE_MEM", rows)
        yield


def _select(
    target: Target, tables: Tables, table: str, dtype: np.dtype[Any], wanted: dict[str, str]
) -> Iterator[tuple[Array, Array]]:
    """Batches as rows of `dtype`, and with all the wanted columns. Early releases spell `streamPtr` as `stream_ptr`."""
    known = {name.replace("_", "").lower(): name for name in tables.columns(table) if name.isidentifier()}
    selected = {key: known.get(name.lower(), "NULL") for key, name in (wanted | {"device": "deviceId"}).items()}
    for found in tables.integers(table, -1, **selected):
        timely = (found["start"] > 0) & (found["start"] < NEVER)
        if not timely.all():
            cause = f"rows of {table} have no usable {wanted['start']}"
            target.report(tables.file, 0, cause, Damage.BAD_TIME, int((~timely).sum()))
        if len(found := pick(found, timely)):
            found["device"] = device_numbers(found["device"])
            rows = blank(dtype, len(found))
            for name in selected.keys() & set(dtype.names or ()):
                rows[name] = found[name]
            yield rows, found
