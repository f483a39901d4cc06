"""training_trace: the tags that a graph leaves on an old Ascend device, up to MindSpore 1.5."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from ...store.problems import Damage
from ..common.sliced_files import SUFFIX, Slices, streams
from ..file_format import File, Target
from ..msprof.records import layout
from .descriptions import Descriptions
from .devices import counter_clock
from .findings import kept
from .op_names import type_in
from .step_points import MAX_COLLECTIVES, Collective, TracedStep, stage_steps

FILES = rf"training_trace(?:\.[\w.]+)?{SUFFIX}"
UNNAMED = "Collective"
_RECORD = layout(20, tag=(0, "<u8"), stream=(10, "<u2"), time=(12, "<i8"))
# 0 or the job's id begins a step. Any other odd tag begins a collective, and the next tag ends it.
_FORWARD_START, _BACKWARD_END, _STEP_END = 1, 2, 255


def read_training_trace(target: Target, files: list[File]) -> Iterator[None]:
    for stream in streams(target, files):
        ops = kept(target.store, Descriptions).points.get(stream.device, {})
        yield from stage_steps(target, stream.device, _steps(target, stream, ops), with_collectives=True)


def _records(target: Target, stream: Slices) -> Iterator[tuple[str, int, int, int, int]]:
    """Each one's file and offset, then its tag, stream and time, or 0 for a wrong time. A gap is a timeless start."""
    carry, file, end, size, clock = b"", "", 0, _RECORD.itemsize, counter_clock(target, stream.device)
    for piece in stream.pieces():
        if piece.after_gap:
            target.skip(len(carry))
            carry = b""
            yield piece.file, 0, 0, 0, 0
        data, file, end = carry + piece.data, piece.file, piece.offset + len(piece.data)
        records = np.frombuffer(data, _RECORD, len(data) // size)
        target.add_records(len(records))
        times = clock.to_ns(records["time"] * (sound := clock.plausible(records["time"]))) * sound
        target.skip(size * int((~sound).sum()))
        offsets = (end - len(data) + size * np.arange(len(records))).clip(min=0)
        columns = (column.tolist() for column in (offsets, records["tag"], records["stream"], times))
        yield from zip(repeat(file), *columns)
        carry = data[records.nbytes :]
    if carry:
        cause = f"the stream ends {len(carry)} bytes into a record"
        target.report(file, max(0, end - len(carry)), cause, Damage.TORN_TAIL)
        target.skip(len(carry))


def _steps(target: Target, stream: Slices, ops: dict[int, str]) -> Iterator[TracedStep]:
    number = previous_end = 0
    times: dict[int, int] = {}  # by tag
    by_stream: dict[int, list[Collective]] = {}
    for file, offset, tag, stream_id, time in _records(target, stream):
        if not 0 < tag <= _STEP_END:
            # A step that never ended is not to lengthen the next one.
            previous_end = 0 if times or not time else previous_end
            times, by_stream = {}, {}
        elif tag == _STEP_END:
            number, forward_start = number + 1, times.get(_FORWARD_START, 0)
            collectives = [each for own in by_stream.values() for each in own]
            points = forward_start, times.get(_BACKWARD_END, 0)
            step = TracedStep(previous_end or forward_start, time, number, *points, collectives)
            if step.is_plausible:
                yield step
            else:
                cause = f"step {number} lacks its forward start or backward end, or its times are out of order"
                target.report(file, offset, cause, Damage.BAD_TIME)
            previous_end, times, by_stream = time if step.is_plausible else 0, {}, {}
        elif tag > _BACKWARD_END and tag % 2 == 0 and (start := times.pop(tag - 1, None)) is not None:
            own, name = by_stream.setdefault(stream_id, []), ops.get(tag - 1, "")
            column = f"stream_{stream_id}_{len(own)}_{type_in(name) or 'parallel'}"
            if len(own) < MAX_COLLECTIVES:
                own.append(Collective(column, name or UNNAMED, stream_id, start, time))
        else:
            times[tag] = time
