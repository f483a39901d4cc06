"""Marks the time in which an export does not show what a device did, so that it is not taken for free time."""

from collections.abc import Iterator

import numpy as np

from ...columns.rows import BLIND_SPOT, NEVER, Array, Blindness, TaskFlag, flagged, pick
from ...store.store import Store
from ...store.timeline import Timeline
from ..staging import Staging


def add_blind_spots(timeline: Timeline, starts: Array, ends: Array, cause: Blindness) -> None:
    spots = np.zeros(len(starts), BLIND_SPOT)
    spots["start"], spots["end"], spots["cause"] = starts, ends, cause
    timeline.blind_spots.append(spots)


def blind_everywhere(timeline: Timeline, cause: Blindness) -> None:
    timeline.add_blind_spot(0, NEVER - 1, cause)


def blind_unexported_steps(staging: Staging, store: Store, device: int) -> Iterator[None]:
    """msprof lists every iteration, but may export the tasks of only one. No launches show that the others had any."""
    timeline = store.device(device)
    has_host_marks = bool(len(store.marks)) and store.is_aligned(timeline)
    if not timeline.kernels or (has_host_marks and timeline.linked_kernels):
        return
    # The last of the host's marks may be the empty one that stop() closes.
    blocks = (pick(marks, marks["work_ops"] > 0) for marks in store.marks.blocks())
    missing, example = 0, None
    for marks in blocks if has_host_marks else timeline.marks.blocks():
        marks = pick(marks, marks["end"] <= staging.whole_until)
        marks = pick(marks, _have_no_kernels(timeline, marks))
        middles = marks["start"] + (marks["end"] - marks["start"]) // 2
        add_blind_spots(timeline, middles, middles, Blindness.NOT_EXPORTED)
        if len(marks) and not missing:
            example = int(marks["number"][0])
        missing += len(marks)
        yield
    if missing:
        which = f"step {example}" if missing == 1 else f"{missing} steps, such as step {example}"
        staging.notes.append(
            f"the export has no kernels of device {device} in {which}, so there are no phases: export every iteration"
        )


def _have_no_kernels(timeline: Timeline, marks: Array) -> Array:
    is_empty = np.ones(len(marks), bool)
    for tasks in timeline.tasks.overlapping(int(marks["start"].min(initial=NEVER)), int(marks["end"].max(initial=0))):
        kernels = pick(tasks, flagged(tasks, TaskFlag.KERNEL | TaskFlag.COMPUTE | TaskFlag.COLLECTIVE))
        begun = np.sort(kernels["start"]).searchsorted(marks["end"])
        ended = np.sort(kernels["end"]).searchsorted(marks["start"], "right")
        is_empty &= begun <= ended
    return is_empty
