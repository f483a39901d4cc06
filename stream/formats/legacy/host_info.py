"""host_info: the host's ranges up to MindSpore 2.3, as a row for each start and each end."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np

from ...columns.joins import Keyed, map_distinct
from ...columns.rows import OP, Array, column_at, columns, convert, pick
from ...columns.table import Table
from ...store.op_types import range_meaning
from ..common.csv_text import Csv, Rows
from ..file_format import File, Target
from ..framework.op_range import CUSTOM
from .devices import MAX_TIME

FILES = r"host_info_(?P<rank>[0-9]{1,9})\.csv"
MAX_OPEN = 100_000  # ranges that have begun and not ended
_TIME = "time_stamp(us)", "time_stamp"
_START, _END = 0, 1  # anything else is a moment
_NAMED_SPAN = columns(i8="start end name")  # `name` is a place among host_info's names


def read_host_info(target: Target, files: list[File]) -> Iterator[None]:
    reader, target.staging.framework = _Reader(target), "mindspore"
    for file in files:
        for rows in Csv(target, file, "tid", "module_name", "event", "stage", "start_end", _TIME):
            reader.add(rows)
            yield
    yield from reader.stage()


class _Reader:
    def __init__(self, target: Target) -> None:
        self._target, self._strings = target, target.store.strings
        self._ranges = target.staging.new_rows(OP)
        self._names: dict[str, int] = {}
        self._open: dict[tuple[int, str], list[tuple[int, str]]] = defaultdict(list)

    def add(self, rows: Rows) -> None:
        times, edges, threads = rows.integers(*_TIME, scale=1000), rows.integers("start_end"), rows.integers("tid")
        rows.reject((times < 0) | (times >= MAX_TIME) | (edges < 0), "it has no time_stamp or start_end")
        names = map("::".join, zip(*map(rows.texts, ("module_name", "event", "stage")), strict=True))
        numbers = (column.tolist() for column in (rows.sound & (times > 0), times, edges, threads))
        ranges = []
        for name, info, timed, time, edge, thread in zip(names, rows.texts("custom_info"), *numbers, strict=True):
            if not timed:
                continue  # with profile_framework="memory", rows have no time
            if edge == _START:
                if len(self._open) < MAX_OPEN:
                    self._open[thread, name].append((time, info))
                continue
            start, earlier_info = self._begun((thread, name)) if edge == _END else (time, "")
            if 0 < start <= time:
                self._names.setdefault(name, len(self._names))
                detail = self._strings.intern_object({CUSTOM: text} if (text := info or earlier_info) else {})
                name_id, (kind, number) = self._strings.intern(name), range_meaning(name)
                ranges.append((start, time, -1, number, thread & 0x7FFFFFFF, 0, name_id, detail, kind))
        self._ranges.add(np.array(ranges, OP))

    def stage(self) -> Iterator[None]:
        """Leaves out the ranges that op_range or a trace has too. Their times and thread ids differ, so a range is
        the same if it has the name and overlaps."""
        store, staging = self._target.store, self._target.staging
        known = Table(store.spool, _NAMED_SPAN)
        for ops in chain(store.ops.blocks(), staging.ops.batches(), staging.marks.batches()) if self._names else ():
            spans = self._spans(ops)
            known.append(pick(spans, spans["name"] >= 0))
            yield
        for ranges in self._ranges.batches():
            own = self._spans(ranges)
            near = known.between(int(own["start"][0]), int(own["end"].max()))
            before = Keyed(near["name"], near["start"]).latest(own["name"], own["end"])
            staging.add_ops(pick(ranges, column_at(near, "end", before, 0) < own["start"]))
            yield

    def _begun(self, key: tuple[int, str]) -> tuple[int, str]:
        stack = self._open.pop(key, [(0, "")])
        if len(stack) > 1:
            self._open[key] = stack
        return stack.pop()

    def _spans(self, ops: Array) -> Array:
        spans = convert(ops, _NAMED_SPAN)
        spans["name"] = map_distinct(lambda name: self._names.get(self._strings[name], -1), np.int64, ops["name"])
        return spans
