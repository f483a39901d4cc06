"""Inputs of unusual shapes, each at one size and at ten times that."""

import json
from dataclasses import replace

from stepwatch.stream.simulator import Job, Write, simulate

_ONE = Job(stages=1, replicas=1, layers=8, microbatches=4, kernel_ns=30_000, run_ahead=1, level=1, seed=71)


def write_captures(job, folder, only_first=False):
    first = None
    for item in simulate(job):
        if isinstance(item, Write):
            first = first or item.path.partition("/")[0]
            if not only_first or item.path.startswith(f"{first}/"):
                (folder / item.path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / item.path).open("ab") as file:
                    file.write(item.data)


def _write_trace(folder, steps, threads, name):
    """A Kineto trace of 2,000 launches a step, spread over the threads and as many streams."""

    def event(cat, name, pid, tid, ts, dur, **args):
        return json.dumps(
            {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}
        )

    folder.mkdir(parents=True)
    with (folder / "host_1.1700000000000.pt.trace.json").open("w") as file:
        file.write('{"schemaVersion": 1, "baseTimeNanoseconds": 1700000000000000000, "traceEvents": [')
        for step in range(steps):
            began = step * 50_000
            file.write("," * bool(step) + event("user_annotation", f"ProfilerStep#{step}", 9, 1, began, 45_000))
            for place in range(2000):
                number, at, lane = step * 2000 + place + 1, began + 10 + place * 20, 1 + place % threads
                file.write("," + event("cpu_op", name("aten::op", number), 9, lane, at, 10))
                file.write("," + event("cuda_runtime", "cudaLaunchKernel", 9, lane, at + 2, 5, correlation=number))
                file.write("," + event("kernel", name("kernel", number), 0, lane, at + 9, 15, correlation=number))
        file.write("]}")


SHAPES = {
    "tiny-captures": lambda folder, n: write_captures(replace(_ONE, layers=1, steps=2, windows=30 * n), folder),
    "huge-step": lambda folder, n: write_captures(replace(_ONE, steps=1, layers=100, microbatches=4 * n), folder),
    "hccl-heavy": lambda folder, n: write_captures(
        replace(_ONE, stages=2, replicas=2, layers=1, microbatches=8, steps=30 * n, collectives="tasks"), folder, True
    ),
    "stacks": lambda folder, n: write_captures(replace(_ONE, framework="torch", details=True, steps=15 * n), folder),
    "threads": lambda folder, n: _write_trace(folder, 10 * n, 1000, lambda stem, number: f"{stem}{number % 50}"),
    "long-names": lambda folder, n: _write_trace(
        folder, 3 * n, 1, lambda stem, number: f"{stem}<{'T, ' * 400}{number}>"
    ),
}
