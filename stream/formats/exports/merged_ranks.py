"""Recognizes a trace that a tool has merged from the traces of several ranks.

The ranks of such a trace reuse each other's launch ids, thread ids and device numbers, and each has its own steps.
Reading it as one capture would add up their work, so it is refused.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from .events import Columns, EventKind, Lane

MAX_NAMED = 3
_RANK_LABEL = re.compile(r"\[.*\]")  # SGLang puts `[TP00-PP01]` before each pid


def merged_processes(columns: Columns, files: Sequence[str]) -> dict[str, str]:
    """For each merged file, the names of some processes that belong to different ranks."""
    by_role: dict[tuple[str, str], set[str]] = defaultdict(set)
    for lane in columns.lanes:
        if role := _role(columns, lane):
            by_role[lane.file, role].add(str(lane.pid)[:60])
        if label := _RANK_LABEL.match(str(lane.pid)[:60]):
            by_role[lane.file, "rank"].add(label[0])
    wanted = set(files)
    return {
        file: ", ".join(sorted(processes)[:MAX_NAMED])
        for (file, _), processes in by_role.items()
        if len(processes) > 1 and file in wanted
    }


def _role(columns: Columns, lane: Lane) -> str | None:
    """What the lane's process does, if one rank has only one such process."""
    if lane.kind == EventKind.GPU_CALL:
        return "launches"
    process = columns.labels.get((lane.file, "process_name", lane.pid, 0), "")
    if lane.kind == EventKind.CALL and process.endswith("CANN"):
        return "launches"
    return "ops" if lane.cat == "cpu_op" and process.endswith("Python") else None
