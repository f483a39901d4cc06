"""Simulated jobs of every kind, and their files."""

from collections import defaultdict

from stepwatch.stream.simulator import Job, TrueStep, Write, simulate

MODES = {
    "ffts": Job(),
    "ffts-level1": Job(level=1, run_ahead=2, framework="torch"),
    "tasks": Job(collectives="tasks"),
    "tasks-level1": Job(collectives="tasks", level=1),
    "aicpu": Job(collectives="aicpu"),
    "aicpu-level1-wrap": Job(collectives="aicpu", level=1, first_task_id=65_530),
    "mc2": Job(collectives="mc2"),
    "mc2-level1": Job(collectives="mc2", level=1),
    "wrap": Job(first_task_id=65_500, slice_bytes=4096),
    "narrow-wrap": Job(chip="910b-narrow", first_task_id=65_500),
    "device-marks": Job(marks="device", framework="none"),
    "static": Job(graph="static", marks="device", level=1),
    "captured": Job(graph="captured", framework="torch"),
    # One step only: from the second replay on, msprof gives a run's MC2 operators one name, and merges them.
    "captured-mc2": Job(graph="captured", collectives="mc2", steps=1),
    "warm-up-discards": Job(framework="torch", slice_bytes=2048, first_task_id=65_533),
    "mstx": Job(mstx=True),
    "910a": Job(chip="910a", first_task_id=65_500),
    "910a-static": Job(chip="910a", graph="static", marks="device", level=1),
    "950": Job(chip="950", first_task_id=65_500),
    "950-aicpu": Job(chip="950", collectives="aicpu", level=1),
    "950-static": Job(chip="950", graph="static", marks="device"),
}
# A ring is told from the pipeline by metadata that is written at stop, so only a finished capture is exact.
FINISHED_MODES = MODES | {"ring": Job(framework="torch", context_parallel=True, replicas=3)}


def steps_of(job, rank=0):
    return [item for item in simulate(job) if isinstance(item, TrueStep) and item.rank == rank]


def writes_of(job, part):
    return [item for item in simulate(job) if isinstance(item, Write) and part in item.path]


def write_rank(job, root, rank=0):
    """Writes the job's files, and returns one rank's capture folder and true steps."""
    files = defaultdict(bytearray)
    for write in writes_of(job, ""):
        files[root / write.path] += write.data
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    steps = steps_of(job, rank)
    return root / steps[0].capture, steps
