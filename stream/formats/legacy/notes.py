"""Why one of these captures gives fewer results than it could."""

from ...columns.rows import NO_TIME
from ...store.store import Store
from .descriptions import Descriptions
from .devices import Coverage
from .findings import found
from .gpu import Gpu
from .pipeline import Pipeline


def legacy_notes(store: Store) -> list[str]:
    """For a capture of a kind that never has an op_range. Empty for any other."""
    has_steps = bool(len(store.marks)) or any(len(timeline.marks) for timeline in store.devices.values())
    coverage = found(store, Coverage)
    lacks_tasks = not any(timeline.kernels for timeline in store.devices.values()) or store.whole_until == NO_TIME
    if found(store, Gpu):
        return [] if has_steps else ["MindSpore marks steps on a GPU only in graph mode, so this is one span"]
    if found(store, Descriptions) or coverage:
        notes = ["there is no hwts log or output_timeline_data, so the kernels' times are unknown"] * lacks_tasks
        return notes + ["there is no training_trace or step_trace_raw table, so there are no steps"] * (not has_steps)
    if found(store, Pipeline) and not (store.devices or len(store.ops) or len(store.cpu_kernels)):
        return ["it holds only the dataset pipeline's files, which give the minddata tables and no steps"]
    return []
