"""How full the device's data queue was whenever GetNext read it: AICPUMI slices, or minddata_aicpu made from them."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ...columns.rows import columns
from ...columns.table import Table
from ...store.store import Store
from ..common.csv_text import BATCH_ROWS, Lines
from ..common.sliced_files import SUFFIX, streams
from ..file_format import File, Target
from .findings import kept

FILES = rf"DATA_PREPROCESS\.(?:dev\.)?AICPUMI{SUFFIX}|minddata_aicpu_(?P<rank>[0-9]{{1,9}})\.txt"
READ = columns(i8="start end size", u4="name")  # times are the AI CPU's own microseconds
_N = "([0-9]{1,18})"
_LINE = re.compile(rf"\s*(\S+)\s+{_N}\s+{_N}\s+{_N}\s*")
_FIELDS = [re.compile(each) for each in (r"Node:([^,\s]+)", f"Run start:{_N}", f"Run end:{_N}", f"queue size:{_N}")]


class DeviceQueue:
    def __init__(self, store: Store) -> None:
        self.reads = Table(store.spool, READ)
        self.empty_reads = 0
        self._strings = store.strings

    def add(self, reads: list[tuple[str, ...]]) -> None:
        rows = np.array([(*map(int, numbers), self._strings.intern(name)) for name, *numbers in reads], READ)
        self.reads.append(rows)
        self.empty_reads += int((rows["size"] == 0).sum())


def read_device_queue(target: Target, files: list[File]) -> Iterator[None]:
    queue = kept(target.store, DeviceQueue, lambda: DeviceQueue(target.store))
    for stream in streams(target, files):
        for entries in stream.entries():
            reads = []
            for entry in entries:
                values = tuple(match[1] for field in _FIELDS if (match := field.search(entry.text)))
                if len(values) == len(_FIELDS):
                    reads.append(values)
                elif "Node:" not in entry.text:  # other nodes read no queue
                    stream.reject(entry, "a Node line")
            queue.add(reads)
            yield
    for file in [] if len(queue.reads) else [file for file in files if ".slice_" not in file.name.lower()]:
        rows = _rows(target, Lines(target, file))
        while batch := list(islice(rows, BATCH_ROWS)):
            queue.add(batch)
            yield


def _rows(target: Target, lines: Lines) -> Iterator[tuple[str, ...]]:
    for line in filter(str.strip, lines):
        if match := _LINE.fullmatch(line):
            target.add_records(1)
            yield match.groups()
        elif "node_name" not in line:
            lines.report("it is not a node's name, start, end and queue size")
