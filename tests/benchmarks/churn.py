"""Series and memory after 1,000 short captures have expired. Usage: python tests/benchmarks/churn.py

Every capture has a new pid and new op names, and every tenth begins a new run. The first 100 are a warm-up.
"""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.stream.simulator import Job
from support.commands import Daemon, until
from support.engine import files_of, simulated
from support.files import write_files

FILES = files_of(simulated(Job(stages=1, replicas=1, level=1))[0])


def state(daemon):
    lines = [line for line in daemon.get("/metrics")[1].splitlines() if not line.startswith("#")]
    own = dict(line.split() for line in lines if line.startswith("process_"))
    resident = float(own["process_resident_memory_bytes"]) / 2**20
    return f"{len(lines)} series, {resident:.1f} MB, {float(own['process_open_fds']):.0f} open files"


def churn(daemon, numbers):
    for number in numbers:
        name = f"M{number:05}".encode()
        files = {path: data.replace(b"MatMul", name) for path, data in FILES.items()}
        write_files(
            daemon.root / f"run{number // 10}" / f"node0_{99_000_000 + number}_20260101000000000_ascend_ms", files
        )
        if number % 10 == 9:
            daemon.wait_until_closed(number + 1 - numbers[0])
    peak = state(daemon)
    for folder in (*daemon.root.iterdir(), *daemon.output.iterdir()):
        shutil.rmtree(folder)
    until(lambda: not daemon.samples("steps_total") and not daemon.total("captures"))
    print(f"after {numbers[-1] + 1} captures: {peak}; once they have expired: {state(daemon)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Daemon(Path(scratch), config="forget_seconds = 20") as running:
        print(f"at the start: {state(running)}")
        churn(running, range(100))
        churn(running, range(100, 1100))
