"""The daemon's memory and open files over a long job. Usage: python tests/soak/months.py [CAPTURES [STEPS_IN_EACH]]

Sixteen devices write window after window, as fast as the daemon finalizes them. Old captures are deleted, and so are
old final files, through `keep_mb`. Growth counts from when a tenth of the captures is done.
"""

import json
import shutil
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.stream.simulator import Job
from support.commands import Daemon, until
from support.engine import files_of, simulated
from support.files import write_files

DEVICES = 16
KEPT_ROUNDS = 3
ALLOWED_GROWTH = 0.05


def later(files, seconds):
    """The same window, recorded so much later."""

    def moved(data):
        fields = json.loads(data)
        times = {key: str(int(value) + seconds * 10**6) for key, value in fields.items() if "Time" in key and value}
        return json.dumps(times | {key: value for key, value in fields.items() if key not in times}).encode()

    return {
        name: moved(data) if "_info" in name.rpartition("/")[2][:10] and not name.endswith(".done") else data
        for name, data in files.items()
    }


def figures(daemon):
    lines = daemon.get("/metrics")[1].splitlines()
    own = dict(line.split() for line in lines if line.startswith("process_"))
    return float(own["process_resident_memory_bytes"]) / 2**20, float(own["process_open_fds"])


def wait_for(daemon, finished, steps):
    def is_there():
        time.sleep(0.3)
        return daemon.total("captures", state="finished") >= finished and daemon.total("steps_total") >= steps

    until(is_there)


def main(captures=10_000, steps=100):
    job = Job(stages=1, replicas=8, microbatches=1, steps=steps, framework="none", marks="device", jitter=0.03)
    windows = [files_of(simulated(job, rank)[0]) for rank in range(8)]
    rounds, kept, began, samples = captures // DEVICES, deque(), time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch, Daemon(Path(scratch), config="keep_mb = 200") as daemon:
        for number in range(rounds):
            for device in range(DEVICES):
                name = f"node{device // 8}_{99_000_000 + device}_{20260101000000000 + number}_ascend_ms"
                folder = write_files(
                    Path(scratch, name, "PROF_1"), later(windows[device % 8], 60 * (number * 2 + device // 8))
                )
                (daemon.root / "job").mkdir(exist_ok=True)
                kept.append(folder.parent.rename(daemon.root / "job" / name))
            # One round is always under way, so that the daemon never waits for us.
            wait_for(daemon, len(kept) - DEVICES, number * DEVICES * steps)
            while len(kept) > KEPT_ROUNDS * DEVICES:
                shutil.rmtree(kept.popleft())
            if (number + 1) % max(1, rounds // 10) == 0 or number == rounds - 1:
                wait_for(daemon, len(kept), (number + 1) * DEVICES * steps)
                until(lambda: daemon.total("captures") == daemon.total("captures", state="finished"))
                samples.append(figures(daemon))
                print(
                    f"{(number + 1) * DEVICES} captures, {time.monotonic() - began:.0f} s: "
                    f"{samples[-1][0]:.1f} MB, {samples[-1][1]:.0f} open files",
                    flush=True,
                )
        counted, series = daemon.total("steps_total"), len(daemon.samples("steps_total"))
    growth = [last / first - 1 for first, last in zip(samples[0], samples[-1], strict=True)]
    print(f"{counted:.0f} steps in {series} series. Memory grew by {growth[0]:.1%}, and open files by {growth[1]:.1%}")
    assert (counted, series) == (rounds * DEVICES * steps, DEVICES)
    return growth


if __name__ == "__main__":
    sys.exit(max(main(*map(int, sys.argv[1:]))) >= ALLOWED_GROWTH)
