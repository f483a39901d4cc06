"""The task log of an old Ascend job, named by the framework's descriptions."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ...columns.rows import NEVER, NO_TIME, TASK, Array, column_at, pick
from ...columns.table import Table
from ...store.problems import Damage, Problems
from ..common.sliced_files import SUFFIX, Slices, streams
from ..common.time_order import Intake
from ..file_format import File, Target
from ..msprof import reader as msprof
from ..msprof.task_log import TaskLog
from .devices import AI_CORE, AI_CPU, Device, counter_clock, new_tasks
from .task_ids import ID_MASK, TaskIds

FILES = rf"hwts\.(?:data|log\.data\.45\.dev\.profiler_default_tag){SUFFIX}"
UNDESCRIBED = "UNKNOWN"


def read_hwts(target: Target, files: list[File]) -> Iterator[None]:
    for stream in streams(target, files):
        ids, first = TaskIds(target, stream.device), stream.files[min(stream.files)].name
        is_live = bool(msprof.FILE.fullmatch(first))
        if len(ids.known):
            if is_live:
                # MindSpore 1.6 to 2.0: the live reader has had this log, but CANN recorded no launches to name it by.
                target.store.device(stream.device).tasks = Table(target.store.spool, TASK, "launch")
            yield from _read(target, stream, ids, is_live)
        elif not is_live:
            cause = "no Framework task_desc_info slice names its tasks, so kernels cannot be told from waits"
            target.report(first, 0, cause, Damage.MISSING_FILE)
            target.skip(stream.size())


def _read(target: Target, stream: Slices, ids: TaskIds, is_live: bool) -> Iterator[None]:
    device, inbox = Device(target, stream.device), stream.inbox("hwts")
    if is_live:
        inbox.problems = Problems()  # the live reader has counted them
    log = TaskLog(inbox, counter_clock(target, stream.device), is_v6=False)
    for piece in chain(stream.pieces(), [None]):
        target.add_records(log.add(piece, wide=False))
        runs, blind_spots = log.take(Intake.MORE_FOLLOWS if piece else Intake.ENDED, (NO_TIME, NEVER))
        if len(blind_spots) and not is_live:
            target.store.device(stream.device).add_blind_spots(blind_spots)
        _stage(target, device, runs, ids)
        yield
    device.end_log()


def _stage(target: Target, device: Device, runs: Array, ids: TaskIds) -> None:
    intern, tasks = target.store.strings.intern, new_tasks(runs["start"], runs["end"])
    tasks["stream"], tasks["task"] = runs["key"] >> 48, runs["key"] >> 16 & ID_MASK
    found = ids.find(tasks["stream"], tasks["task"])
    for column, missing in (("name", intern(UNDESCRIBED)), ("op_type", 0), ("detail", 0)):
        tasks[column] = column_at(ids.known, column, found, missing)
    # The log shows only the hand-over to an AI CPU. Its work is in DATA_PREPROCESS.
    on_ai_cpu = column_at(ids.known, "on_ai_cpu", found, 0) == 1
    is_op = (found >= 0) & ~on_ai_cpu
    tasks["type"] = np.where(is_op, intern(AI_CORE), np.where(on_ai_cpu, intern(AI_CPU), intern(UNDESCRIBED)))
    device.add_tasks(pick(tasks, ~is_op))
    device.add_op_runs(pick(tasks, is_op))
