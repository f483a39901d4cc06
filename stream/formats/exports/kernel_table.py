"""kernel_details.csv and op_summary.csv: types, shapes and counters; with nothing richer, the kernels themselves."""

import re
from collections.abc import Iterator

import numpy as np

from ...columns.joins import groups, map_distinct
from ...columns.rows import MARK, NEVER, NO_TIME, TASK, UNSET, Array, convert, pick
from ...store.op_types import TENSOR_COLUMNS, kernel_flags
from ..common.csv_text import MISSING, Csv, Rows, plain
from ..file_format import Content, File, Target, device_in
from ..staging import STAGED_COLLECTIVE, STAGED_TASK, unlinked
from . import dating
from .rows import classify_collectives, group_of

PREPARING = "preparing"  # in `store.extras`: the vendor's Preparing, by device (or None) and step
_NAME, _TYPE, _CORE = ("Name", "Op Name"), ("Type", "OP Type"), ("Accelerator Core", "Task Type")
_START, _DURATION = ("Start Time(us)", "Task Start Time(us)"), ("Duration(us)", "Task Duration(us)")
_OLD_START = "Task Start Time"  # in ns
_DETAILS = {
    "OP State": ("OP State",),
    "Block Num": ("Block Num", "Block Dim"),
    "Mix Block Num": ("Mix Block Num", "Mix Block Dim"),
    "HF32 Eligible": ("HF32 Eligible",),
    **{column: (column,) for column in TENSOR_COLUMNS},
}
_COUNTER = re.compile(r"ai[cv]|.*(ratio|rate|cycles|time\(us\)|bw\(gb/s\)|fops|utilization.*)$")
_NOT_COUNTERS = {plain(name) for name in (*_START, "Wait Time(us)", "Task Wait Time(us)")}
_WHOLE = re.compile(r"([0-9]{1,9})([.,]0*)?")
_COLLECTIVE_CORES = "HCCL", "COMMUNICATION"


def read_kernels(target: Target, files: list[File]) -> Iterator[None]:
    steps: dict[tuple[int, int], tuple[int, int]] = {}
    target.staging.may_repeat |= len(files) > 1 and Content.DEVICE in target.contents
    for file in files:
        damage = target.store.problems.by_format[target.format]
        for rows in Csv(target, file, _NAME, (*_START, _OLD_START), _DURATION):
            _read(target, file.name, rows, steps)
            yield
        if Content.DEVICE in target.contents and target.store.problems.by_format[target.format] > damage:
            target.staging.is_damaged = True
    if Content.ITERATIONS in target.contents and not target.staging.has_marks:
        _mark_steps(target, steps)


def _read(target: Target, name: str, rows: Rows, steps: dict[tuple[int, int], tuple[int, int]]) -> None:
    store, strings = target.store, target.store.strings
    tasks = unlinked(STAGED_TASK, len(rows))
    tasks["start"] = rows.times(*_START) if rows.has(*_START) else rows.times(_OLD_START, scale=1)
    durations = rows.times(*_DURATION)
    rows.reject(
        (tasks["start"] < 0) | (durations < 0) | (tasks["start"] > NEVER // 2) | (durations > NEVER // 4),
        "its time is out of range",
    )
    tasks["end"] = tasks["start"] + durations
    for column, header in (
        ("model", "Model ID"),
        ("task", "Task ID"),
        ("stream", "Stream ID"),
        ("context", "Context ID"),
    ):
        tasks[column] = rows.integers(header, missing=UNSET)
    for column, headers in (("name", _NAME), ("op_type", _TYPE), ("type", _CORE)):
        tasks[column] = _interned(target, rows.texts(*headers))
    tasks["detail"] = _details(target, rows) * (tasks["op_type"] != 0) if tasks["op_type"].any() else 0
    devices, numbers = rows.integers("Device_id", missing=-1), rows.integers("Step Id", missing=-1)
    counters = {
        _counter_name(header): rows.floats(header)
        for header in rows.header
        if Content.KERNELS in target.contents and _COUNTER.match(plain(header)) and plain(header) not in _NOT_COUNTERS
    }
    rows.reject(devices > 9999, "its Device_id is out of range")
    if not rows.sound.any():
        return
    shift = dating.shift(target, name, int(tasks["start"][rows.sound][0]))
    tasks["start"] += shift or 0
    tasks["end"] += shift or 0
    is_collective = map_distinct(
        lambda core, name: strings[core] in _COLLECTIVE_CORES or strings[name].startswith("hcom_"),
        bool,
        tasks["type"],
        tasks["name"],
    ) & map_distinct(lambda name: not strings[name].endswith(("AicpuKernel", "AivKernel")), bool, tasks["name"])
    store.dialect.blocks = "Block Dim" if rows.has("Block Dim") else "Block Num"
    if (cores := tasks["type"][is_collective]).any():
        store.dialect.collective_core = strings[int(cores.max())]
    if "Step ID" in rows.header or "Step Id" in rows.header:
        target.staging.framework = target.staging.framework or (
            "mindspore" if "Step ID" in rows.header else "torch_npu"
        )
    known = target.staging.devices
    default = next(iter(known)) if len(known) == 1 else device_in(name) or 0
    for number, members in groups(np.where(devices >= 0, devices, default)[rows.sound]):
        members = np.flatnonzero(rows.sound)[members]
        own, kernels = tasks.take(members), members[~is_collective[members]]
        device = target.staging.device(number)
        if counters:
            store.device(number).counters.add(
                tasks["start"][kernels],
                tasks["stream"][kernels],
                {key: each[kernels] for key, each in counters.items()},
            )
        if Content.DEVICE in target.contents:
            device.dated = shift is not None
            _stage(target, number, tasks.take(kernels), pick(own, is_collective[members]))
        else:
            device.descriptions.add(convert(pick(tasks.take(kernels), tasks["op_type"][kernels] != 0), TASK))
        for step, inside in groups(numbers[members]):
            low, high = steps.get((number, step), (NEVER, NO_TIME))
            steps[number, step] = int(own["start"][inside].min(initial=low)), int(own["end"][inside].max(initial=high))


def _counter_name(header: str) -> str:
    name, bracket, unit = header.partition("(")
    return "_".join(name.lower().split()) + bracket + (unit.lower() if plain(unit) == "us)" else unit.strip())


def _interned(target: Target, texts: list[str]) -> list[int]:
    known = {text: 0 if text in MISSING else target.store.strings.intern(text) for text in dict.fromkeys(texts)}
    return list(map(known.__getitem__, texts))


def _details(target: Target, rows: Rows) -> Array:
    keys = list(zip(*(rows.texts(*headers) for headers in _DETAILS.values()), strict=True))

    def describe(key: tuple[str, ...]) -> int:
        stated = {name: text for name, text in zip(_DETAILS, key, strict=True) if text not in MISSING}
        fields = {
            name: int(whole[1]) if "Num" in name and (whole := _WHOLE.fullmatch(text)) else text.strip('"')
            for name, text in stated.items()
        }
        return target.store.strings.intern_object(fields)

    known = {key: describe(key) for key in dict.fromkeys(keys)}
    return np.array(list(map(known.__getitem__, keys)), np.uint32)


def _stage(target: Target, number: int, kernels: Array, others: Array) -> None:
    store, device = target.store, target.staging.device(number)
    kernels["flags"] = map_distinct(lambda name: kernel_flags(store.strings[name]), np.uint16, kernels["name"])
    collectives = convert(others, STAGED_COLLECTIVE)
    collectives["detail"] = collectives["stream"] = 0
    collectives["group"] = map_distinct(
        lambda name: store.strings.intern(group_of(store.strings[name], store)), np.uint32, others["name"]
    )
    classify_collectives(collectives, store)
    device.tasks.add(kernels)
    device.collectives.add(collectives)


def _mark_steps(target: Target, steps: dict[tuple[int, int], tuple[int, int]]) -> None:
    """A step reaches from its first row to its last. The vendor's Preparing says how much earlier the host began it."""
    stated = target.store.extras.get(PREPARING)
    preparing: dict[tuple[int, int], int] = stated if isinstance(stated, dict) else {}
    for (number, step), (start, end) in steps.items():
        if step >= 0:
            mark = np.zeros(1, MARK)
            start -= preparing.get((number, step), preparing.get((-1, step), 0))
            mark["start"], mark["end"], mark["number"] = start, end, step
            target.staging.device(number).marks.add(mark)
            target.staging.device(number).steps_are_stated = True


def read_preparing(target: Target, files: list[File]) -> Iterator[None]:
    """step_trace_time.csv has sums and no times, so only this column adds to the kernels."""
    found: dict[tuple[int, int], int] = {}
    for rows in Csv(target, files[0], "Step", "Computing"):
        columns = (
            rows.integers("Device_id", missing=-1),
            rows.integers("Step", missing=-1),
            rows.integers("Preparing", scale=1000),
        )
        found |= {
            (device, step): ns
            for device, step, ns in zip(*(c.tolist() for c in columns), strict=True)
            if 0 < ns < NEVER // 8
        }
        yield
    target.store.extras[PREPARING] = found
