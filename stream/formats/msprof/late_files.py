"""The slices of a device's stream that is read once, after the live ones."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...columns.rows import Array
from ...store.clock import Clock
from ...store.timeline import Timeline
from ..common.sliced_files import streams
from ..file_format import File, Target
from .control import Control
from .records import RecordReader

SLICES = r"\.data\.[0-9]+\.slice_[0-9]{1,9}"
_PATH = re.compile(r"device_(?P<device>[0-9]{1,4})/data/(?P<kind>\w+)\.data\.(?P=device)\.slice_[0-9]+")


class DeviceFiles(NamedTuple):
    timeline: Timeline
    control: Control
    clock: Clock
    is_v6: bool
    wide_streams: bool
    streams: dict[str, list[File]]  # by the first word of their names


def by_device(target: Target, files: list[File]) -> Iterator[DeviceFiles]:
    """For the devices whose own task log has been read: these files only add to its tasks."""
    if (prof := target.prof) is None:
        return
    held: dict[int, dict[str, list[File]]] = {}
    for file in files:
        if path := _PATH.fullmatch(file.name.removeprefix(prof.prefix)):
            held.setdefault(int(path["device"]), {}).setdefault(path["kind"], []).append(file)
    for device, own in held.items():
        timeline, control = target.store.devices.get(device), prof.device_controls.get(device)
        if timeline and control and control.info and control.clock:
            yield DeviceFiles(timeline, control, control.clock, control.info.is_v6, prof.wide_streams, own)


def records_of(
    target: Target, files: list[File], dtype: np.dtype[Any], magic: int
) -> Iterator[tuple[RecordReader, Array]]:
    for stream in streams(target, files):
        reader = RecordReader(stream.inbox(), dtype, magic)
        yield from ((reader, records) for records in stream.read_by(reader))
