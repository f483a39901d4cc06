"""start_time: one moment on the host's monotonic clock and on the GPU's, which sets CPU kernels among the GPU's."""

import re
from collections.abc import Iterator

from ...columns.rows import SPAN
from ...columns.table import Table
from ..common.csv_text import Lines
from ..file_format import File, Target
from .devices import MAX_TIME

FILES = r"start_time_(?P<rank>[0-9]{1,9})\.txt"
_LINE = re.compile(r"\s*(host_monotonic_raw_time|gpu_start_time)\(ns\)\s*:\s*([0-9]{1,19})\s*")


def read_gpu_clock(target: Target, files: list[File]) -> Iterator[None]:
    store, lines = target.store, Lines(target, files[0])
    times = {match[1]: int(match[2]) for match in map(_LINE.fullmatch, lines) if match}
    if len(times) < 2 or max(times.values()) >= MAX_TIME:
        lines.report("it lacks host_monotonic_raw_time or gpu_start_time", skipped=0)
        return lines.skip_all()
    host, gpu, first = times["host_monotonic_raw_time"], times["gpu_start_time"], store.cpu_kernels.extent()[0]
    if len(store.cpu_kernels) and abs(first - host) < abs(first - gpu):
        monotonic, store.cpu_kernels = store.cpu_kernels, Table(store.spool, SPAN)
        for block in monotonic.blocks():
            rows = block.copy()
            rows["start"] += gpu - host
            rows["end"] += gpu - host
            store.cpu_kernels.append(rows)
            yield
