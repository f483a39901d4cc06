"""The dataset pipeline: its ops with samples of their queues and CPU use, and the time that each batch took."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from ...store.problems import TOO_DEEP, Damage
from ..common.csv_text import BATCH_ROWS, Lines
from ..file_format import File, Target
from .devices import note_rank
from .findings import kept
from .op_names import short_name

FILES = (
    r"(?:pipeline_profiling|minddata_cpu_utilization)_(?P<rank1>[0-9]{1,9})\.json|"
    r"(?:device_queue|dataset_iterator)_profiling_(?P<rank2>[0-9]{1,9})\.txt"
)
MAX_JSON_BYTES = 64 << 20  # a sample of each op every 10 ms comes to about 10 MB an hour
STAGES = PIPELINE, PUSH, BATCH = range(3)
_DURATION, _QUEUE_DEPTH = 0, 1

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Percent = Annotated[float, msgspec.Meta(ge=0, lt=2**32)]


class Queue(msgspec.Struct):
    size: list[_Count] = []
    length: _Count = 0


class _Metrics(msgspec.Struct):
    output_queue: Queue | None = None
    user_utilization: list[_Percent] = []
    sys_utilization: list[_Percent] = []


class Op(msgspec.Struct):
    op_id: int
    op_type: str = ""
    num_workers: _Count | None = None
    metrics: _Metrics | None = None
    children: list[int] | None = None

    @property
    def queue(self) -> Queue | None:
        """An op without one runs inline, on its parent's thread."""
        return self.metrics.output_queue if self.metrics else None


class _Samples(msgspec.Struct):
    op_info: list[Op]
    sampling_interval: int | float | None = None


@dataclass
class Pipeline:
    ops: dict[int, Op] = field(default_factory=dict)  # in order of id
    sampling_interval: int | float | None = None
    cpu_percent: dict[int, float] = field(default_factory=dict)  # each op's mean
    milliseconds: dict[int, float] = field(default_factory=dict)  # the mean of each of STAGES


def read_pipeline(target: Target, files: list[File]) -> Iterator[None]:
    pipeline, target.staging.framework = kept(target.store, Pipeline), "mindspore"
    by_kind = {short_name(file.name).lower().partition("_")[0]: file for file in files}
    note_rank(target, files[0])
    if samples := _samples(target, by_kind.get("pipeline")):
        pipeline.ops = {op.op_id: op for op in sorted(samples.op_info, key=lambda op: op.op_id)}
        pipeline.sampling_interval = samples.sampling_interval
        for op in samples.op_info:
            op.op_type = op.op_type.strip()
    yield
    for op in samples.op_info if (samples := _samples(target, by_kind.get("minddata"))) else ():
        if op.metrics:
            use = list(map(sum, zip(op.metrics.sys_utilization, op.metrics.user_utilization, strict=False)))
            pipeline.cpu_percent |= {op.op_id: sum(use) / len(use)} if use else {}
    if file := by_kind.get("device") or by_kind.get("dataset"):
        yield from _read_batches(target, Lines(target, file), pipeline, is_iterator="device" not in by_kind)


def _samples(target: Target, file: File | None) -> _Samples | None:
    if file is None:
        return None
    with file.open() as content:
        data = content.read(MAX_JSON_BYTES + 1)
    if len(data) > MAX_JSON_BYTES:
        target.report(file.name, 0, f"it is larger than {MAX_JSON_BYTES >> 20} MiB", Damage.TOO_LARGE)
        target.skip(file.size())
        return None
    try:
        samples = msgspec.json.decode(data.decode("utf-8-sig"), type=_Samples, strict=False)
    except RecursionError:
        target.report(file.name, 0, f"it is {TOO_DEEP}", Damage.TOO_LARGE)
        target.skip(len(data))
        return None
    except ValueError as error:
        target.report(file.name, 0, f"cannot be parsed: {error}")
        target.skip(len(data))
        return None
    target.add_records(len(samples.op_info))
    return samples


def _read_batches(target: Target, lines: Lines, pipeline: Pipeline, is_iterator: bool) -> Iterator[None]:
    """A line is a kind, a stage or capacity, the batch, a value, and in all but the oldest files the time in ms."""
    sums, counts, previous = dict.fromkeys(STAGES, 0), dict.fromkeys(STAGES, 0), None
    for words in filter(None, map(str.split, lines)):
        if len(words) not in (4, 5) or not all(len(word) < 19 and word.removeprefix("-").isdecimal() for word in words):
            lines.report("it is not four or five whole numbers")
            continue
        target.add_records(1)
        kind, stage, batch, value, time = *map(int, words[:4]), int(words[4]) if len(words) == 5 else None
        if batch < 2:  # the first batch includes the pipeline's start
            previous = time
        elif kind == _DURATION and stage in STAGES:
            sums[stage], counts[stage] = sums[stage] + value, counts[stage] + 1
        elif kind == _QUEUE_DEPTH and is_iterator and time is not None:
            if previous is not None:
                sums[BATCH], counts[BATCH] = sums[BATCH] + time - previous, counts[BATCH] + 1
            previous = time
        if not lines.number % BATCH_ROWS:
            yield
    pipeline.milliseconds = {stage: sums[stage] / count for stage, count in counts.items() if count}
