"""aicpu.data: what the AI CPU says of the tasks into which it expands a collective. The host has no record of those."""

from collections.abc import Iterator

import numpy as np

from ...columns.joins import Keyed, map_distinct
from ...columns.rows import MILLISECOND, NO_TIME, Array, convert, pick
from ...columns.table import Table
from ..file_format import File, Target
from .host_records import HCCL_TASK
from .late_files import SLICES, DeviceFiles, by_device, records_of
from .records import HOST_MAGIC, host_layout, layout
from .task_log import run_key, unpack_ids
from .transfers import described_transfers

NAMES = f"aicpu{SLICES}"
FIRST_PLANE = 1 << 16  # each of these streams is a plane of its own, apart from the host's

_NOTE = np.dtype([*((name, HCCL_TASK[name]) for name in HCCL_TASK.names or ()), ("key", "<i8")])
_HALF = layout(
    116,
    item=(0, "<u8"),
    group=(16, "<u8"),
    source=(24, "<u4"),
    target=(28, "<u4"),
    notify=(40, "<u8"),
    time=(48, "<i8"),
    bytes=(80, "<u8"),
    task=(88, "<u4"),
    stream=(96, "<u2"),
    data_type=(101, "u1"),
    link=(102, "u1"),
    transport=(103, "u1"),
    rdma=(104, "u1"),
)
_RECORD = host_layout(256, halves=(24, (_HALF, 2)))
_TASK_DETAILS = 13


def read_expanded_tasks(target: Target, files: list[File]) -> Iterator[None]:
    for device in by_device(target, files):
        notes = Table(target.store.spool, _NOTE)
        for _, records in records_of(target, device.streams["aicpu"], _RECORD, HOST_MAGIC):
            notes.append(_notes(device, records["halves"][records["type"] == _TASK_DETAILS].ravel()))
            yield
        if len(notes):
            yield from _add_transfers(target, device, notes)


def _notes(device: DeviceFiles, halves: Array) -> Array:
    halves = halves[device.clock.plausible(halves["time"])]  # an unused half is zero
    notes = convert(halves, _NOTE)
    notes["start"] = notes["end"] = device.clock.to_ns(halves["time"])
    ids = (0, halves["task"]) if device.is_v6 else unpack_ids(halves["stream"], halves["task"], device.wide_streams)
    notes["key"], notes["plane"] = run_key(*ids), halves["stream"].astype(np.uint32) + FIRST_PLANE
    return notes


def _add_transfers(target: Target, device: DeviceFiles, notes: Table) -> Iterator[None]:
    assert target.prof
    timeline, strings = device.timeline, target.store.strings
    leading_planes: set[int] = set()  # of MC2 operators, which have no task of the host's to lead them
    for tasks in timeline.tasks.blocks():
        if not len(made := pick(tasks, tasks["launch"] == NO_TIME)):
            continue
        # A task may wait for long, but it was made during its collective.
        first = int(made["start"].min())
        since = int(timeline.collectives.between(first, first)["start"].min(initial=first))
        near = notes.between(since - MILLISECOND, int(made["end"].max()))
        keys = run_key(0 if device.is_v6 else made["stream"], made["task"])
        note = Keyed(near["key"], near["start"]).latest(keys, made["end"])
        made, own = pick(made, note >= 0), near.take(note[note >= 0])
        signals = map_distinct(lambda kind: strings[kind] == "C_CORE_SQE", bool, made["type"])
        leading_planes.update(own["plane"][signals].tolist())
        rows = described_transfers(strings, target.prof.dictionary, made, own)
        rows["collective"], rows["master"] = NO_TIME, np.isin(own["plane"], list(leading_planes))
        if device.is_v6:  # its task log has no streams
            rows["stream"] = own["plane"] - FIRST_PLANE
        rows["group"] = map_distinct(lambda group: strings.intern(str(group)), np.uint32, own["group"])
        timeline.transfers.append(rows)
        yield
