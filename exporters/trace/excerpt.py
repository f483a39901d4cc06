"""A small trace of a few steps, from their links in memory."""

import io
from collections.abc import Sequence

import numpy as np

from ...stream.columns.joins import by_start
from ...stream.columns.rows import Array, TaskFlag, flagged, pick
from ...stream.results import Finished, Links
from .events import Events, Process
from .layers import DAY_NS, PIDS_PER_LAYER


def excerpt(steps: Sequence[Finished]) -> bytes:
    kept = [(each.step, each.links) for each in steps if each.links]
    file, first = io.BytesIO(), min(links.start for _, links in kept)
    is_dated = kept[0][0].start_ns is not None
    events = Events(file, first // DAY_NS * DAY_NS if is_dated else None, vendor=False)
    marks, host, hardware, hccl = (
        Process(events, place * PIDS_PER_LAYER, name, "")
        for place, name in enumerate(("Steps", "Host", "Ascend Hardware", "HCCL"), 1)
    )
    shift = 0 if is_dated else -first

    def merged(part: str) -> tuple[Array, Array]:
        """The steps' rows as one, and each one's name: every step has its own dictionary."""
        pieces: list[tuple[Array, Links]] = [(getattr(links, part), links) for _, links in kept]
        rows = np.concatenate([rows for rows, _ in pieces])
        names = np.array([links.names[name] for rows, links in pieces for name in rows["name"].tolist()], object)
        order = by_start(rows["start"], rows["end"])
        return rows.take(order), names[order]

    for step, links in kept:
        times = np.array([[links.start], [links.end]]) + shift
        figures = {f"{phase}_ns": ns for phase, ns in step.phases().items()}
        marks.slices("Steps", np.ones(1, int), times[0], times[1], np.array([f"Step {step.step}"], object), [figures])
    ranges, names = merged("host")
    host.slices("Thread {}", ranges["thread"], ranges["start"] + shift, ranges["end"] + shift, names)
    work, names = merged("rows")
    for process, own in ((hardware, ~flagged(work, TaskFlag.COLLECTIVE)), (hccl, flagged(work, TaskFlag.COLLECTIVE))):
        rows = pick(work, own)
        tids = process.slices("Stream {}", rows["stream"], rows["start"], rows["end"], names[own])
        source, target = (host.pid, rows["op_thread"], rows["op_start"]), (process.pid, tids, rows["start"])
        events.flows("launch", "async_npu", source, target, np.isin(rows["op_start"], ranges["start"]))
    events.close()
    return file.getvalue()
