"""msprof's step_trace.csv: the iterations of a graph."""

from collections.abc import Iterator

import numpy as np

from ...columns.joins import groups
from ...columns.rows import MARK, NEVER, NO_TIME, pick
from ..common.csv_text import Csv
from ..file_format import File, Target, device_in
from .dating import DateVote, add_shift
from .iterations import Iterations

_END = "Iteration End(us)", "Iteration End"


def read_iterations(target: Target, files: list[File]) -> Iterator[None]:
    iterations, known = Iterations(target.staging), target.staging.devices
    for file in files:
        default, dates = next(iter(known)) if len(known) == 1 else device_in(file.name) or 0, DateVote()
        for rows in Csv(target, file, "Iteration ID", _END, "Iteration Time(us)"):
            marks = np.zeros(len(rows), MARK)
            marks["number"] = rows.times("Iteration ID", scale=1)
            devices, models = rows.integers("Device_id", missing=default), rows.integers("Model ID", missing=0)
            is_numbered = rows.sound & (devices >= 0)
            ends, lengths = rows.integers(*_END, scale=1000), rows.integers("Iteration Time(us)", scale=1000)
            has_times = (ends != NO_TIME) & (lengths != NO_TIME)
            marks["start"] = np.where(has_times, (ends - lengths).clip(-NEVER // 2, NEVER // 2), NO_TIME)
            marks["end"] = np.where(has_times, ends, NO_TIME)
            # An iteration that was still running at the stop has no times. One whose times are rejected is repaired.
            is_given = is_numbered & (has_times | ~rows.sound)
            marks = pick(marks, is_given)
            dates.add(marks["end"])
            add_shift(marks, dates.shift(target, file.name))
            for key, members in groups((devices % 10_000 << 32 | models & 0xFFFFFFFF)[is_given]):
                iterations.add(*divmod(key, 1 << 32), marks.take(members))
            yield
    target.staging.may_repeat |= len(files) > 1
    iterations.stage()
