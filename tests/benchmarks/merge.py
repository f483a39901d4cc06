"""`merge` against the simulator's truth. Usage: python tests/benchmarks/merge.py FIRST_SEED SEEDS [JOB...]

Each rank's clock is up to 5 ms and 30 ppm off, and in every other run one rank is a fifth slower. With `size` as the
JOB, it gives the time and peak memory over 64 larger ranks instead.
"""

import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.stream.simulator import Fault, Job
from support.commands import stepwatch
from support.files import write_job
from support.merged import Merged

JOBS = {
    "8x8": Job(stages=8, replicas=8, microbatches=8, steps=3),
    "2x32": Job(stages=2, replicas=32, steps=3, framework="torch"),
    "1x64": Job(stages=1, replicas=64, steps=3),
    "4x2-jitter": Job(stages=4, replicas=2, microbatches=4, steps=6, jitter=0.02, run_ahead=1, framework="torch"),
    "2x4-long": Job(stages=2, replicas=4, steps=200, kernel_ns=2_000_000),
    "2x2-one-step": Job(steps=1),
    "2x2-device-marks": Job(steps=5, marks="device", framework="none", graph="static"),
}
LARGE = Job(stages=4, replicas=16, microbatches=8, layers=8, steps=16, level=1, clock_skew_ns=5_000_000)


def accuracy(name, seeds):
    worst = stated = ranks = exceeded = unaligned = right = 0
    for seed in seeds:
        job = replace(JOBS[name], seed=seed, clock_skew_ns=5_000_000, clock_drift_ppm=30)
        slow = [Random(seed).randrange(job.ranks)] * (seed % 2)
        extra = 4 * job.microbatches * job.kernel_ns
        job = replace(job, faults=tuple(Fault(n + 1, rank, "slow", extra) for n in range(job.steps) for rank in slow))
        with tempfile.TemporaryDirectory() as scratch:
            truth = write_job(Path(scratch, "run"), job)
            merged = Merged(Path(scratch, "merged.json"), Path(scratch, "run"), "--layers", "device")
            for each, off in merged.misplaced(truth):
                if each["name"] != each["reference"]:
                    worst, stated = max(worst, off), max(stated, each["error_ns"])
                    ranks, exceeded = ranks + 1, exceeded + (off > each["error_ns"])
        unaligned += sum(each["reference"] != merged.ranks[0]["name"] for each in merged.ranks)
        right += [int(name.split()[1]) for name in merged.summary["slow"]] == slow
    print(
        f"{name}: off by at most {worst / 1000:.1f} us, stated at most {stated / 1000:.1f} us, exceeded on {exceeded} "
        f"of {ranks} ranks, {unaligned} not joined, verdict right in {right} of {len(seeds)} runs",
        flush=True,
    )


def size():
    with tempfile.TemporaryDirectory() as scratch:
        write_job(Path(scratch, "run"), LARGE)
        began, output = time.perf_counter(), Path(scratch, "merged.json")
        said = stepwatch("-f", "%M kB", "stepwatch", "merge", f"{scratch}/run", "--output", output, program="time")
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(said.stderr, f"{output.stat().st_size / 1e6:.0f} MB in {time.perf_counter() - began:.1f} s", end=", ")
        print(f"{used.ru_utime + used.ru_stime:.1f} CPU s")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for name in sys.argv[3:] or JOBS:
        size() if name == "size" else accuracy(name, range(first, first + count))
