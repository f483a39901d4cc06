"""Which op holds the dataset pipeline up, by MindSpore's thresholds. All figures are percentages."""

from collections.abc import Iterator
from typing import NamedTuple

BUSY_WORKER, IDLE_WORKER = 75, 20
LOW_SOURCE_QUEUE = 50
OFTEN_EMPTY = 60
WIDE_GAP = 50  # between the use of an op's two queues
STARVED_QUEUE = 10
_SINGLE_THREADED = frozenset("Barrier Concat EpochCtrl Rename Repeat Shuffle Skip Take Zip".split())
_TO_DEVICE = "DeviceQueue", "DataQueue"


class Stage(NamedTuple):
    """One op. The queue is its output's, and None if it runs inline."""

    id: int
    name: str
    workers: int | None
    children: list[int]
    queue_size: float | None
    queue_use: float | None
    queue_empty: float | None
    cpu: float | None

    @property
    def cpu_per_worker(self) -> float | None:
        return round(self.cpu / self.workers, 2) if self.workers and self.cpu is not None else None

    def __str__(self) -> str:
        return f"{self.name}(id={self.id})"


def findings(stages: list[Stage]) -> dict[str, list[str]]:
    """Under the summary's keys. Of several suspects, the one nearest to the network is the bottleneck."""
    by_id = {stage.id: stage for stage in stages}
    fed = [(stage, _source(stage, by_id)) for stage in stages if stage.name not in _SINGLE_THREADED]
    suspects = [(stage, why) for stage, source in fed if (why := _suspicion(stage, source))]
    found = {
        "cpu_analysis_details": [text for stage, _ in fed for text in _on_cpu(stage)],
        "queue_analysis_details": [text for pair in fed for text in _on_queues(*pair)],
        "bottleneck_warning": [str(stage) for stage, _ in suspects[:1]],
        "bottleneck_suggestion": [why for _, why in suspects[:1]],
    }
    return {key: texts for key, texts in found.items() if texts}


def _source(stage: Stage, by_id: dict[int, Stage]) -> Stage | None:
    """The op whose queue it reads."""
    seen = {stage.id}
    while stage.children and stage.children[0] in by_id and stage.children[0] not in seen:
        stage = by_id[stage.children[0]]
        seen.add(stage.id)
        if stage.queue_size is not None:
            return stage
    return None


def _on_cpu(stage: Stage) -> Iterator[str]:
    if (cpu := stage.cpu_per_worker) is None:
        return
    if cpu > BUSY_WORKER:
        yield f"{stage} keeps each worker {cpu}% busy: raise its num_parallel_workers above {stage.workers}."
    elif cpu < IDLE_WORKER and stage.workers != 1:
        yield f"{stage} keeps each of its {stage.workers} workers only {cpu}% busy: fewer may do."


def _on_queues(stage: Stage, source: Stage | None) -> Iterator[str]:
    use = stage.queue_use
    if stage.name == "Batch":  # its two queues hold items of different sizes
        return
    if source is None:
        if use is not None and use <= LOW_SOURCE_QUEUE:
            yield f"{stage} reads the data, and fills only {use}% of its queue: raise its num_parallel_workers."
    elif stage.name in _TO_DEVICE:
        if (source.queue_empty or 0) > OFTEN_EMPTY:
            yield f"{stage} has nothing to send {source.queue_empty}% of the time, so the device waits for data."
    elif use is not None and source.queue_use is not None and source.queue_use - use > WIDE_GAP:
        yield (
            f"{stage} is slower than {source}: its input queue is {source.queue_use}% full, its output queue {use}%. "
            "Raise its num_parallel_workers or prefetch_size."
        )


def _suspicion(stage: Stage, source: Stage | None) -> str | None:
    if stage.name in _TO_DEVICE or (cpu := stage.cpu_per_worker) is None:
        return None
    if cpu > BUSY_WORKER:
        return next(_on_cpu(stage))
    supply = source.queue_use if source and cpu < IDLE_WORKER else None
    if supply is not None and (supply < STARVED_QUEUE or (stage.queue_use or 0) - supply > WIDE_GAP):
        return f"{stage} waits for {source}, with its workers {cpu}% busy: speed that up, or raise prefetch_size."
    return None
