"""kernel_details.csv: each kernel and collective, with the vendor's columns and the device's uncorrected times."""

from collections.abc import Iterator
from itertools import chain
from typing import TextIO

import numpy as np

from ...stream.columns import (
    NEVER,
    NO_TIME,
    TASK,
    UNSET,
    Array,
    OpKind,
    TaskFlag,
    column_at,
    convert,
    flagged,
    join,
    pick,
)
from ...stream.engine import Engine
from ...stream.joins import map_distinct
from ...stream.links import launching_ops
from ...stream.store import Store, Timeline
from ...stream.table import slices
from ..output import MISSING, Output, cells
from .step_windows import Windows, is_mindspore, step_windows

_TIMES = "Accelerator Core", "Start Time(us)", "Duration(us)", "Wait Time(us)"
_TENSORS = tuple(f"{side} {what}" for side in ("Input", "Output") for what in ("Shapes", "Data Types", "Formats"))
_DETAILS = "Block Num", "Mix Block Num", "HF32 Eligible", *_TENSORS
LEVEL0 = "Name", "Type", *_TIMES, "Block Dim"
LEVEL1 = "Model ID", "Task ID", "Stream ID", "Name", "Type", "OP State", *_TIMES, *_DETAILS, "Context ID"


def write_kernel_details(output: Output) -> Iterator[None]:
    with output.text("kernel_details.csv") as file:
        yield from _write(output.engine, file)


def _write(engine: Engine, file: TextIO) -> Iterator[None]:
    store, mindspore = engine.store, is_mindspore(engine)
    windows = {device: step_windows(engine, device) for device in store.devices}
    detailed = any(timeline.detailed for timeline in store.devices.values())
    has_steps, has_device = any(windows.values()), not mindspore or len(store.devices) > 1
    header = ["Step ID" if mindspore else "Step Id"] * has_steps + ["Device_id"] * has_device
    file.write(cells(*header, *(LEVEL1 if detailed else LEVEL0)) + "\r\n")
    for device, timeline in sorted(store.devices.items()):
        previous_end = NEVER
        for rows in _kernels_and_collectives(store, timeline):
            ops, op = launching_ops(store, rows) if mindspore else (store.ops.read(0, 0), np.full(len(rows), -1))
            op[column_at(ops, "kind", op, OpKind.WORK) != OpKind.LAUNCH] = -1
            wait = np.maximum(rows["start"] - np.append(previous_end, rows["end"][:-1]), 0)
            previous_end = int(rows["end"][-1])
            template, values = _columns(store, rows, column_at(ops, "name", op, 0), wait, detailed)
            if has_steps:
                values.insert(0, _step_ids(windows[device], rows, column_at(ops, "start", op, NO_TIME), mindspore))
            template = "%s," * has_steps + f"{device}," * has_device + template + "\r\n"
            file.write(
                template * len(rows) % tuple(chain.from_iterable(zip(*(v.tolist() for v in values), strict=True)))
            )
            yield


def _kernels_and_collectives(store: Store, timeline: Timeline) -> Iterator[Array]:
    for low, high in slices(NO_TIME + 1, NEVER, timeline.tasks, timeline.collectives):
        tasks, collectives = timeline.tasks.starting(low, high), convert(timeline.collectives.starting(low, high), TASK)
        collectives["type"] = store.strings.intern("COMMUNICATION")
        collectives["stream"] = collectives["task"] = collectives["context"] = UNSET
        collectives["detail"] = 0
        rows = join((pick(tasks, flagged(tasks, TaskFlag.KERNEL)), collectives), TASK)
        if len(rows):
            yield rows.take(np.argsort(rows["start"], kind="stable"))


def _columns(store: Store, rows: Array, op_names: Array, wait: Array, detailed: bool) -> tuple[str, list[Array]]:
    """A row's template, and the columns that fill it."""
    strings = store.strings

    def describe(op_type: int, core: int, detail: int) -> tuple[str, str]:
        fields = strings.fields(detail)
        fields |= {key: f'"{fields[key]}"' for key in ("Input Shapes", "Output Shapes") if key in fields}
        state = [fields.get("OP State", MISSING)] * detailed
        before = cells(strings[op_type] or MISSING, *state, strings[core] if op_type else MISSING)
        return before, cells(
            *(fields.get(key, 0 if "Num" in key else MISSING) for key in (_DETAILS if detailed else _DETAILS[:1]))
        )

    def numbers(values: Array) -> Array:
        return np.where(values == UNSET, MISSING, values.astype(object))

    names = map_distinct(
        lambda op, name: cells(f"{strings[op]}/" * bool(op) + strings[name]), object, op_names, rows["name"]
    )
    before, after = map_distinct(describe, object, rows["op_type"], rows["type"], rows["detail"]).T
    times = [part for ns in (rows["start"], rows["end"] - rows["start"], wait) for part in np.divmod(ns, 1000)]
    template, values = "%s,%s,%d.%03d\t,%d.%03d,%d.%03d,%s", [names, before, *times, after]
    if not detailed:
        return template, values
    identities = rows["model"], numbers(rows["task"]), numbers(rows["stream"])
    return f"%d,%s,%s,{template},%s", [*identities, *values, numbers(rows["context"])]


def _step_ids(windows: Windows | None, rows: Array, op_start: Array, mindspore: bool) -> Array:
    if windows is None or not len(windows.number):
        return np.full(len(rows), "")
    place = windows.holding(np.where(op_start > NO_TIME, op_start, rows["start"]))
    numbers: Array = np.append(windows.number.astype(object), windows.number[-1] if mindspore else "")[place]
    return numbers
