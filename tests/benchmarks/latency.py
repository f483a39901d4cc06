"""A step's time from its bytes to /metrics, and what the daemon costs. Usage: python tests/benchmarks/latency.py

Simulated ranks, eight unless stated, write in real time. A step's bytes count as on disk from the first moment at
which one pass over the files so far gives that step whole.
"""

import sys
import tempfile
import threading
import time
from bisect import bisect_left
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.stream.simulator import Job, TrueStep, Write, simulate
from support.commands import Daemon, until
from support.engine import files_of, one_pass
from support.files import append

BASE = Job(stages=2, replicas=4, layers=8, microbatches=4, kernel_ns=500_000, run_ahead=1)
JOBS = {
    "MindSpore, one long window, one rank": replace(BASE, stages=1, replicas=1, steps=60),
    "torch_npu, one long window": replace(BASE, framework="torch", steps=60),
    "MindSpore, one long window": replace(BASE, steps=60),
    "MindSpore, windows of 5 steps": replace(BASE, steps=5, windows=6, gap_steps=5),
}


def has_step(passes, writes, step, count):
    if (step.capture, count) not in passes:
        steps = one_pass(files_of(writes[:count]))[1]
        passes[step.capture, count] = {(each.step, each.kernels) for each in steps if each.phases()}
    return (step.step, step.kernels) in passes[step.capture, count]


def measure(job, folder):
    items = list(simulate(job))
    writes = [item for item in items if isinstance(item, Write)]
    steps = [item for item in items if isinstance(item, TrueStep) and item.rank == 0]
    written, seen, scrapes = {}, {}, []

    def train():
        for write in writes:
            time.sleep(max(0, began + (write.at_ns - writes[0].at_ns) / 1e9 - time.monotonic()))
            append(daemon.root / "run" / write.path, write.data)
            written[id(write)] = time.monotonic()

    def all_seen():
        asked = time.monotonic()
        count = int(daemon.total("steps_total", device="0"))
        scrapes.append(time.monotonic() - asked)
        seen.update({place: time.monotonic() for place in range(len(seen), count)})
        time.sleep(0.08)
        return count == len(steps)

    with Daemon(folder) as daemon:
        began, trainer = time.monotonic(), threading.Thread(target=train)
        trainer.start()
        until(all_seen)
        trainer.join()
        daemon.wait_until_closed(job.ranks * job.windows)
        own = dict(line.split() for line in daemon.get("/metrics")[1].splitlines() if line.startswith("process_"))
        elapsed = time.monotonic() - began
        assert "again" not in daemon.log
    delays, passes = [], {}
    for place, step in enumerate(steps):
        mine = [write for write in writes if write.path.startswith(step.capture)]
        inside = [replace(write, path=write.path.partition("/")[2]) for write in mine]
        count = bisect_left(range(len(inside)), True, key=partial(has_step, passes, inside, step))
        delays.append(seen[place] - written[id(mine[count - 1])])
    rate = sum(step.kernels for step in steps) * job.ranks / elapsed
    cpu, resident = (
        float(own["process_cpu_seconds_total"]) / elapsed,
        float(own["process_resident_memory_bytes"]) / 2**20,
    )
    return (
        f"median {median(delays):.2f} s, worst {max(delays):.2f} s; {rate:,.0f} kernels/s take {cpu:.0%} of a core and "
        f"{resident:.0f} MB; a scrape takes {median(scrapes) * 1000:.0f} ms"
    )


if __name__ == "__main__":
    for name, job in JOBS.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name}: {measure(job, Path(scratch))}", flush=True)
