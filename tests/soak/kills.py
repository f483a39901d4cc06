"""Kills the daemon at random moments of a job. Usage: python tests/soak/kills.py [RUNS [FIRST_SEED [PROCESSES]]]

In each run the daemon is killed one to four times, and its last life must end with the steps, phases and final files of
`analyze`. No scrape may show a counter that has gone back. The daemon is forked, so that it starts at once.
"""

import logging
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.daemon.config import Config
from stepwatch.daemon.run import run_daemon
from stepwatch.stream.simulator import Job, Write, simulate
from support.commands import DIRECT, Results, until
from support.files import append

SMALL = {"stages": 1, "replicas": 1, "microbatches": 1, "slice_bytes": 4096, "queue_records": 60}
JOBS = (
    Job(**SMALL, steps=8, kernel_ns=3_000_000),
    Job(**SMALL, steps=3, windows=2, framework="torch", level=1),
    Job(**SMALL, steps=6, kernel_ns=3_000_000, framework="none", marks="device"),
    Job(**SMALL | {"stages": 2}, steps=2),
)


@cache
def writes_of(job):
    return [item for item in simulate(job) if isinstance(item, Write)]


def write_next(folder, writes, count):
    """Takes them off the list."""
    for item in writes[:count]:
        append(folder / "in/job" / item.path, item.data)
    del writes[:count]


class Life:
    def __init__(self, folder):
        self.url = folder / "state/url"
        self.url.unlink(missing_ok=True)
        config = Config(
            watch=(str(folder / "in"),), listen="127.0.0.1:0", state=str(folder / "state"), output=str(folder / "out")
        )
        self.pid = os.fork()
        if not self.pid:
            logging.disable(logging.WARNING)
            try:
                run_daemon(config)
            finally:
                os._exit(1)

    def scrape(self):
        """The counters of steps, summed over their series, and the states of the captures."""
        totals = Counter()
        with suppress(OSError, ValueError), DIRECT.open(f"{self.url.read_text().strip()}/metrics") as response:
            for line in response.read().decode().splitlines():
                name, _, value = line.rpartition(" ")
                if name.startswith(
                    ("stepwatch_steps_total", "stepwatch_kernels_total", "stepwatch_step_phase_seconds_total")
                ):
                    totals[name.partition("{")[0] + "".join(name.partition("phase=")[2].split('"')[1:2])] += float(
                        value
                    )
                elif name.startswith("stepwatch_captures"):
                    totals[name] = float(value)
        return totals

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        assert os.waitpid(self.pid, 0)[1] == signal.SIGKILL, "the daemon had ended by itself"


def one_run(seed):
    """Gives how many kills there were, and how many of them fell inside the writing of final files."""
    chance, highest, mid_finalize = random.Random(seed), Counter(), 0
    writes = list(writes_of(chance.choice(JOBS)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        (folder / "in").mkdir()
        write = partial(write_next, folder, writes)

        def watch(life):
            totals = life.scrape()
            for name, value in totals.items():
                assert "captures" in name or value >= highest[name] - 1e-12, f"seed {seed}: {name} went back"
                highest[name] = max(value, highest[name])
            return totals

        for _ in range(kills := chance.randint(1, 4)):
            life, aims = Life(folder), chance.random() < 0.35
            try:
                deadline = time.monotonic() + (2 if aims else chance.uniform(0, 0.8))
                write(len(writes) * aims)
                while time.monotonic() < deadline and not (aims and any(folder.glob("out/*/.writing-*"))):
                    write(chance.randrange(len(writes) // 4 + 2))
                    time.sleep(0.002 if aims else chance.uniform(0, 0.1))
                    if not aims and chance.random() < 0.3:
                        watch(life)
                time.sleep(chance.uniform(0, 0.02) * aims)
            finally:
                life.kill()
            mid_finalize += any(folder.glob("out/*/.writing-*"))
            write(chance.randrange(len(writes) // 2 + 1))

        write(len(writes))
        sources, life = find_captures(folder / "in"), Life(folder)
        try:
            until(lambda: time.sleep(0.15) or watch(life)['stepwatch_captures{state="finished"}'] == len(sources))
            found = {name: round(value, 9) for name, value in life.scrape().items() if value and "captures" not in name}
        finally:
            life.kill()
        steps = [step for source in sources for step in Analysis(source, output=folder / "offline")]
        expected = Counter(
            stepwatch_steps_total=len(steps), stepwatch_kernels_total=sum(step.kernels for step in steps)
        )
        for step in steps:
            expected.update(
                {f"stepwatch_step_phase_seconds_total{phase}": ns / 1e9 for phase, ns in step.phases().items()}
            )
        # Device marks come at stop, by when the time between them has been counted as free too.
        if steps[0].host_ops is None:
            assert found.pop(free := "stepwatch_step_phase_seconds_totalfree") >= expected.pop(free)
        assert found == {name: round(value, 9) for name, value in expected.items() if value}, (found, expected)
        live, offline = (
            {each.folder.name: each.contents() for each in Results.under(folder / name)} for name in ("out", "offline")
        )
        assert live == offline, [
            (name, [file for file in files if files[file] != offline.get(name, {}).get(file)])
            for name, files in live.items()
        ]
        assert not any(folder.glob("out/*/.writing-*")), "scratch files are left"
    return kills, mid_finalize


def _tried(seed):
    try:
        return (*one_run(seed), 0)
    except AssertionError as error:
        print(f"seed {seed} failed: {str(error)[:900]}", flush=True)
        return 0, 0, 1


def main(runs=1000, first=0, processes=6):
    with ProcessPoolExecutor(processes) as pool:
        kills, mid_finalize, failures = map(sum, zip(*pool.map(_tried, range(first, first + runs)), strict=True))
    print(f"{runs} runs, {kills} kills, {mid_finalize} of them while final files were being written: {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
