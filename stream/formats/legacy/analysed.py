"""What MindSpore's analysis made of an old Ascend job, for a folder whose slices are gone."""

import re
from collections.abc import Iterator

import msgspec
import numpy as np

from ...columns.rows import MILLISECOND, NO_TIME, UNSET, Array
from ...store.problems import Damage
from ..common.csv_text import Csv, Rows
from ..file_format import Content, File, Target
from .ai_cpu import Figures, add_runs
from .descriptions import tensor_columns
from .devices import AI_CORE, MAX_TIME, TICK_NS, Device, is_unix, new_tasks, note_rank
from .op_names import short_name
from .step_points import Collective, TracedStep, stage_steps
from .training_trace import UNNAMED

FILES = (
    r"output_timeline_data_(?P<rank1>[0-9]{1,9})\.txt|step_trace_raw_(?P<rank2>[0-9]{1,9})_detail_time\.csv|"
    r"(?:framework_raw|aicpu_intermediate)_(?P<rank3>[0-9]{1,9})\.csv"
)
_FULL_NAME, _TYPE = ("full_op_name", "full_kernel_name"), ("op_type", "kernel_type")
_AVERAGE = re.compile(r"'?-|0([.,]0*)?")  # the step number of the last row
_COLLECTIVE = re.compile(r"(stream_(?:([0-9]{1,9})|[a-z]+)_(?:parallel_[0-9]+|[0-9]+_(?:parallel|(.+))))_start_point")


class _Tensor(msgspec.Struct):
    format: str = ""
    data_type: str = ""
    shape: str | list[int] = ""


def read_analysed(target: Target, files: list[File]) -> Iterator[None]:
    def named(prefix: str) -> list[File]:
        return [file for file in files if short_name(file.name).lower().startswith(prefix)]

    # Steps for tasks that a richer format gave belong to that device, whatever the rank is.
    rank, others = note_rank(target, files[0]), target.store.devices.keys() | target.staging.devices.keys()
    number, gives_tasks = min(others) if len(others) == 1 else rank, Content.DEVICE in target.contents
    device = Device(target, number)
    for file in named("step_trace_raw") if Content.ITERATIONS in target.contents else ():
        # An export's tasks may have been given a date that this table lacks.
        steps = (step for step in _steps(target, file) if gives_tasks or is_unix(step.start) == device.staged.dated)
        yield from stage_steps(target, number, steps, with_collectives=gives_tasks)
    if not gives_tasks:
        return
    ops: dict[str, tuple[int, int, int]] = {}
    for file in named("framework_raw"):
        for rows in Csv(target, file, _FULL_NAME, _TYPE):
            ops.update(_ops(target, rows))
            yield
    for file in named("output_timeline"):
        for rows in Csv(target, file, "op_name", "stream_id", "start_time(ms)", "duration(ms)"):
            device.add_op_runs(_tasks(target, rows, ops))
            yield
    device.end_log()
    for file in named("aicpu_intermediate"):
        for rows in Csv(target, file, _TYPE, "run_start", "run_end"):
            _add_ai_cpu_runs(target, device, rows)
            yield


def _ops(target: Target, rows: Rows) -> Iterator[tuple[str, tuple[int, int, int]]]:
    """Each op's task id, type and details."""
    strings = target.store.strings
    numbers = (rows.integers(column, missing=-1).tolist() for column in ("task_id", "block_dim"))
    texts = rows.texts(*_FULL_NAME), rows.texts(*_TYPE), rows.texts("op_info")
    for place, (name, op_type, info, task, blocks) in enumerate(zip(*texts, *numbers, strict=True)):
        try:
            tensors = msgspec.json.decode(info or "{}", type=dict[str, _Tensor])
        except (ValueError, RecursionError) as error:
            rows.reject(np.arange(len(rows)) == place, f"op_info cannot be parsed: {error}")
            tensors = {}
        for tensor in tensors.values():
            tensor.shape = tensor.shape if isinstance(tensor.shape, str) else ",".join(map(str, tensor.shape))
            tensor.data_type = tensor.data_type.removeprefix("NUMBER_TYPE_")
        fields = tensor_columns(msgspec.to_builtins(tensors)) | ({"Block Num": blocks} if blocks >= 0 else {})
        yield name, (task if 0 <= task < UNSET else UNSET, strings.intern(op_type), strings.intern_object(fields))


def _runs(rows: Rows, start: Array, end: Array) -> Array:
    """Rejected rows stay, without times, so that their steps do not look idle."""
    is_huge = (np.abs(start) >= MAX_TIME) | (np.abs(end) >= MAX_TIME)
    rows.reject(is_huge, "its times are missing or out of range", Damage.BAD_TIME)
    return new_tasks(np.where(rows.sound, start, NO_TIME), np.where(rows.sound, end, NO_TIME))


def _tasks(target: Target, rows: Rows, ops: dict[str, tuple[int, int, int]]) -> Array:
    intern, names, streams = target.store.strings.intern, rows.texts("op_name"), rows.integers("stream_id", missing=0)
    start = rows.times("start_time(ms)", scale=MILLISECOND)
    tasks = _runs(rows, start, start + rows.integers("duration(ms)", scale=MILLISECOND))
    tasks["name"], tasks["stream"], tasks["type"] = list(map(intern, names)), streams & 0x7FFFFFFF, intern(AI_CORE)
    tasks["task"], tasks["op_type"], tasks["detail"] = np.array([ops.get(name, (UNSET, 0, 0)) for name in names]).T
    return tasks


def _add_ai_cpu_runs(target: Target, device: Device, rows: Rows) -> None:
    tasks = _runs(rows, rows.times("run_start"), rows.times("run_end"))
    cells = [rows.integers("serial_number", missing=0), *map(rows.floats, Figures._fields[1:])]
    figures = list(map(Figures, *(column.tolist() for column in cells)))
    add_runs(target, device, tasks, rows.texts(*_TYPE), figures)


def _steps(target: Target, file: File) -> Iterator[TracedStep]:
    for rows in Csv(target, file, "step_num", "start_point", "end_point", "fp_point"):

        def times(column: str, rows: Rows = rows) -> list[int]:
            values: list[int] = rows.integers(column, scale=TICK_NS).tolist()
            return values

        rows.sound &= [not _AVERAGE.fullmatch(number) for number in rows.texts("step_num")]
        collectives: list[list[Collective]] = [[] for _ in range(len(rows))]
        for match in filter(None, (_COLLECTIVE.fullmatch(column.strip()) for column in rows.header)):
            for own, start, end in zip(collectives, times(match[0]), times(f"{match[1]}_end_point"), strict=True):
                if start not in (0, NO_TIME):  # the vendor writes zeros for one that did not run
                    own.append(Collective(match[1], match[3] or UNNAMED, int(match[2] or 0), start, end))
        points = times("start_point"), times("end_point"), rows.integers("step_num").tolist()
        steps = list(map(TracedStep, *points, times("fp_point"), times("bp_point"), collectives))
        rows.reject(np.array([not step.is_plausible for step in steps]), "its points are missing or out of order")
        yield from (step for step, sound in zip(steps, rows.sound, strict=True) if sound)
