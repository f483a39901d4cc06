"""msprof's step_trace.csv: the iterations of a graph."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ...columns.joins import groups
from ...columns.rows import MARK, NEVER, NO_TIME, Array, join, pick
from ..common.csv_text import Csv
from ..file_format import File, Target, device_in
from . import dating


def read_iterations(target: Target, files: list[File]) -> Iterator[None]:
    runs: dict[tuple[int, int], list[Array]] = {}
    time: Counter[tuple[int, int]] = Counter()
    known = target.staging.devices
    for file in files:
        default = next(iter(known)) if len(known) == 1 else device_in(file.name) or 0
        for rows in Csv(target, file, "Iteration ID", ("Iteration End(us)", "Iteration End"), "Iteration Time(us)"):
            marks = np.zeros(len(rows), MARK)
            marks["number"], marks["end"] = (
                rows.times("Iteration ID", scale=1),
                rows.integers("Iteration End(us)", "Iteration End", scale=1000),
            )
            length = rows.integers("Iteration Time(us)", scale=1000)
            devices, models = rows.integers("Device_id", missing=default), rows.integers("Model ID", missing=0)
            sound = rows.sound & (marks["end"] != NO_TIME) & (length > 0) & (marks["end"] < NEVER // 2) & (devices >= 0)
            if not sound.any():
                continue
            marks["end"] += dating.shift(target, file.name, int(marks["end"][sound][0])) or 0
            marks["start"] = marks["end"] - length
            for key, members in groups((devices % 10_000 << 32 | models & 0xFFFFFFFF)[sound]):
                own = pick(marks, sound).take(members)
                runs.setdefault(divmod(key, 1 << 32), []).append(own)
                time[divmod(key, 1 << 32)] += int((own["end"] - own["start"]).sum())
            yield
    target.staging.may_repeat |= len(files) > 1
    for device, model in {device: model for (device, model), _ in reversed(time.most_common())}.items():
        target.staging.device(device).marks.add(join(runs[device, model], MARK))
