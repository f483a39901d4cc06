"""Writes the trace as one file, or past the size limit as several."""

from collections.abc import Generator, Iterator

import numpy as np

from ..writing.output import Output
from .layers import Layers
from .parts import Stretches, TimeRange

LEAST_EVENT_BYTES, LEAST_TASK_BYTES = 75, 170
FILL = 0.9  # of the limit, since steps differ in size


def write_trace(output: Output) -> Iterator[None]:
    layers, stretches, limit = Layers(output), Stretches(output), output.options.max_trace_bytes
    yield from layers.measure()
    count, store = len(stretches.chosen), output.store
    tasks = sum(len(timeline.tasks) for timeline in store.devices.values())
    calls = store.call_count * (output.options.level == 2)
    least = (len(store.ops) + calls) * LEAST_EVENT_BYTES + tasks * LEAST_TASK_BYTES
    may_fit = count <= 1 or output.options.steps or least <= limit
    if may_fit and (yield from _write(output, layers, 1, stretches.part(0, count), limit if count > 1 else None)):
        return
    reached = np.append(0, np.cumsum(stretches.row_counts()))
    row_bytes, first, number = max(LEAST_EVENT_BYTES, 2 * max(least, limit) / reached[-1]), 0, 1
    while first < count:
        stop = max(first + 1, int(reached.searchsorted(reached[first] + FILL * limit / row_bytes, "right")) - 1)
        # A single step is never cut, however large.
        size = yield from _write(
            output, layers, number, stretches.part(first, stop), limit if stop > first + 1 else None
        )
        row_bytes = (size or 2 * limit) / (reached[stop] - reached[first])
        first, number = (stop, number + 1) if size else (first, number)


def _write(
    output: Output, layers: Layers, number: int, part: TimeRange, limit: int | None
) -> Generator[None, None, int]:
    """The file's size before any zipping, or 0 if it was given up as too large."""
    with output.open("trace_view.json" if number == 1 else f"trace_view_{number}.json") as file:
        for _ in layers.write(file, part):
            if limit and file.tell() > limit:
                return 0
            yield
        return file.tell()
