"""Framework.*: the op behind each task of an old Ascend job. Text up to MindSpore 1.5, records from 1.6 to 2.0."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...columns.joins import Keyed, map_distinct
from ...columns.rows import Array, columns, join
from ..common.sliced_files import SUFFIX, Slices, streams
from ..file_format import File, Target
from ..msprof.records import layout
from ..msprof.tensors import ENTRY, Tensors
from ..msprof.vocabulary import DATA_TYPES, FORMATS, spell
from .findings import kept

FILES = rf"Framework\.(?:[\w.]*(?:task_desc_info|graph_desc_info|point)|hash_dic|tensor_data_info){SUFFIX}"
# `task` counts on past 65,535, where the device's id starts again.
DESCRIPTION = columns(i8="stream task", u4="name op_type detail", u1="on_ai_cpu")
ANY_STREAM = 0x7FFF
FIRST_GLOBAL_TASK = 25_000  # in text files, an id from here on is unique, and its stream is not the log's

_TASK = layout(
    256,
    magic=(0, "<u2"),
    kind=(4, "<u4"),
    name=(8, "V128"),
    op_type=(136, "V64"),
    blocks=(220, "<u4"),
    stream=(228, "<u4"),
    task=(232, "<u4"),
)
_TENSORS = layout(
    256, magic=(0, "<u2"), stream=(16, "<u4"), task=(20, "<u4"), count=(24, "u1"), entries=(28, ("<u4", (5, ENTRY)))
)
_AI_CPU_KIND = 1
_MINDSPORE_CODES = 200  # CANN's lists hold MindSpore's types and formats from here on; MindSpore 1.6 counts from 0
_TASK_LINE = re.compile(r"(?:\S+\s+)?(\S+)\s+([0-9]{1,9})\s+([0-9]{1,9})\s+([0-9]{1,9})")
_NUMBERED_LINE = re.compile(r"([0-9]{1,20})[:\s]\s*(\S+)")
_ATTRIBUTE = re.compile(r'(\w+):"?([^\s"]*)')
_LABELS = {"shape": "Shapes", "data_type": "Data Types", "format": "Formats"}
_EARLY_TYPES = dict(
    enumerate(
        "BOOL INT INT8 INT16 INT32 INT64 UINT UINT8 UINT16 UINT32 UINT64 FLOAT FLOAT16 FLOAT32 FLOAT64".split(), 27
    )
)


@dataclass
class Descriptions:
    """By device."""

    tasks: dict[int, Array] = field(default_factory=dict)
    points: dict[int, dict[int, str]] = field(default_factory=dict)  # the op at each tag of the step trace


def tensor_columns(tensors: Mapping[str, Mapping[str, object]]) -> dict[str, object]:
    """From `input_0: {shape, data_type, format}` and so on to the columns of kernel_details.csv."""
    return {
        f"{side.title()} {label}": ";".join(str(tensor.get(key, "")) for tensor in own)
        for side in ("input", "output")
        if (own := [tensor for name, tensor in tensors.items() if name.startswith(side)])
        for key, label in _LABELS.items()
    }


def read_descriptions(target: Target, files: list[File]) -> Iterator[None]:
    target.staging.framework = "mindspore"
    by_device = defaultdict(list)
    for stream in streams(target, files):
        by_device[stream.device].append(stream)
    for device, own in by_device.items():
        yield from _Reader(target, own).read(device, kept(target.store, Descriptions))


class _Reader:
    def __init__(self, target: Target, own: list[Slices]) -> None:
        self._streams, self._strings = own, target.store.strings
        self._hashed: dict[int, str] = {}
        self._ops: dict[str, tuple[int, int]] = {}  # each one's type and tensors
        self._parts: list[Array] = []

    def read(self, device: int, descriptions: Descriptions) -> Iterator[None]:
        yield from self._read_numbered("point", descriptions.points.setdefault(device, {}))
        yield from self._read_numbered("hash_dic", self._hashed)
        for stream in self._named("graph_desc_info"):
            yield from self._read_graph(stream)
        for stream in self._named("task_desc_info"):
            yield from self._read_records(stream) if stream.is_binary() else self._read_lines(stream)
        tasks = descriptions.tasks[device] = join(self._parts, DESCRIPTION)
        for stream in self._named("tensor_data_info"):
            yield from self._add_tensors(stream, tasks)

    def _named(self, kind: str) -> list[Slices]:
        return [stream for stream in self._streams if f"{kind}." in stream.name.rpartition("/")[2].lower()]

    def _read_numbered(self, kind: str, texts: dict[int, str]) -> Iterator[None]:
        for stream in self._named(kind):
            for entries in stream.entries():
                for entry in entries:
                    if match := _NUMBERED_LINE.fullmatch(entry.text):
                        texts[int(match[1])] = match[2]
                    else:
                        stream.reject(entry, "a number and a name")
                yield

    def _read_graph(self, stream: Slices) -> Iterator[None]:
        # MindSpore renumbered its types after 1.0, which is also the last to put `host` into the name.
        name = stream.name.rpartition("/")[2]
        codes = {"data_type": _EARLY_TYPES if "host.vm" in name else {} if "vm" in name else DATA_TYPES}
        codes["format"] = FORMATS
        for entries in stream.entries():
            for entry in entries:
                op: dict[str, str] = {}
                tensors: dict[str, dict[str, str]] = {}
                tensor = op
                for key, value in _ATTRIBUTE.findall(entry.text):
                    side, _, what = key.partition("_")
                    if side == "op":
                        op[key] = value
                    elif what == "id":
                        tensor = tensors[f"{side}_{value}"] = {}
                    else:
                        is_code = what in codes and value.isascii() and value.isdecimal() and len(value) < 10
                        tensor[what] = spell(codes[what], int(value)) if is_code else value
                if "op_name" in op:
                    details = self._strings.intern_object(tensor_columns(tensors))
                    self._ops[op["op_name"]] = self._strings.intern(op.get("op_type", "")), details
                else:
                    stream.reject(entry, "an op's description")
            yield

    def _read_lines(self, stream: Slices) -> Iterator[None]:
        for entries in stream.entries():
            rows = []
            for entry in entries:
                if match := _TASK_LINE.fullmatch(entry.text):
                    name, (blocks, task, stream_id) = match[1], map(int, match.groups()[1:])
                    op_type, detail = self._ops.get(name, (0, 0))
                    stream_id = ANY_STREAM if task >= FIRST_GLOBAL_TASK else stream_id
                    detail = self._extended(detail, {"Block Num": blocks})
                    rows.append((stream_id, task, self._strings.intern(name), op_type, detail, False))
                else:
                    stream.reject(entry, "an op's name, block count, task and stream")
            self._parts.append(np.array(rows, DESCRIPTION))
            yield

    def _read_records(self, stream: Slices) -> Iterator[None]:
        for records in stream.records(_TASK):
            rows = np.zeros(len(records), DESCRIPTION)
            rows["stream"], rows["task"] = records["stream"], records["task"]
            rows["on_ai_cpu"] = records["kind"] == _AI_CPU_KIND
            for column in ("name", "op_type"):
                rows[column] = list(map(self._text_in, records[column].tolist()))
            rows["detail"] = map_distinct(lambda n: self._extended(0, {"Block Num": n}), np.uint32, records["blocks"])
            self._parts.append(rows)
            yield

    def _text_in(self, packed: bytes) -> int:
        """A text that is too long for its field is given by its hash."""
        if packed[0]:
            return self._strings.intern(packed[8:].partition(b"\0")[0].decode(errors="replace"))
        number = int.from_bytes(packed[8:16], "little")
        return self._strings.intern(self._hashed.get(number) or str(number))

    def _add_tensors(self, stream: Slices, tasks: Array) -> Iterator[None]:
        tensors, lists = Tensors(self._strings), np.zeros(len(tasks), np.uint32)
        by_id = Keyed(tasks["stream"] << 32 | tasks["task"], np.zeros(len(tasks), np.int64))
        for records in stream.records(_TENSORS):
            entries = records["entries"].copy()
            codes = entries[:, :, 1:3]
            codes[codes < _MINDSPORE_CODES] += _MINDSPORE_CODES
            keys = records["stream"].astype(np.int64) << 32 | records["task"]
            owners = by_id.latest(keys, np.zeros(len(keys), np.int64))
            earlier = np.flatnonzero(lists)
            more = tensors.intern(records["count"], entries)[owners >= 0]
            lists = tensors.gather(np.append(earlier, owners[owners >= 0]), np.append(lists[earlier], more), len(tasks))
            yield
        tasks["detail"] = map_distinct(
            lambda detail, own: self._extended(detail, tensors.columns(own)), np.uint32, tasks["detail"], lists
        )

    def _extended(self, detail: int, more: Mapping[str, object]) -> int:
        return self._strings.intern_object({**self._strings.fields(detail), **more})
