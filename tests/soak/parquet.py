"""Kills a daemon that keeps a history.

Its steps, spikes and kernels must end up as those that `stepwatch history` writes of the finished captures.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from io import StringIO
from multiprocessing import get_context
from pathlib import Path

import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parent.parent))

from soak import kills
from soak.seeds import parse_arguments, run_seeds

from stepwatch.daemon.commands.history import write_history
from stepwatch.daemon.config import Config, HistorySettings
from stepwatch.daemon.history.schema import of_records
from stepwatch.stream.simulator import Fault
from support.commands import until

JOBS = (*kills.JOBS, replace(kills.JOBS[0], steps=14, faults=(Fault(11, 0, "stall", 10**9),)))
HISTORY = HistorySettings(kernels=True, flush_seconds=0.01)
LEARNT_LATE = "rank", "stage", "framework"
NEED_LINKS = "cause", "explanation"  # of the steps before, which a restart forgets


def _rows(root):
    return sorted(
        repr((str(path.parent.relative_to(root)), [v for k, v in row.items() if k not in LEARNT_LATE + NEED_LINKS]))
        for path in root.rglob("*.parquet")
        for row in pq.ParquetFile(path).read(use_threads=False).to_pylist()
    )


def _compare(folder):
    """In a process of its own, since the one that forks daemons must start no thread."""
    with redirect_stdout(StringIO()):
        write_history([folder / "in"], Config(history=HistorySettings(path=str(folder / "offline"), kernels=True)))
    expected, live = _rows(folder / "offline"), folder / "state/history"
    until(lambda: len(_rows(live)) >= len(expected))
    time.sleep(0.3)
    assert _rows(live) == expected, set(_rows(live)) ^ set(expected)


def one_run(seed):
    chance, mid_write = random.Random(seed), 0
    writes = list(kills.writes_of(JOBS[seed % len(JOBS)]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        (folder / "in").mkdir()
        write = partial(kills.write_next, folder, writes)

        def is_writing():
            return any(folder.glob("state/history/*/*/*/.*.writing"))

        for _ in range(count := chance.randint(2, 4)):
            life, aims = kills.Life(folder, history=HISTORY), chance.random() < 0.5
            try:
                write(chance.randrange(len(writes) + 1))
                deadline = time.monotonic() + chance.uniform(0, 1.5)
                while time.monotonic() < deadline and not (aims and is_writing()):
                    write(chance.randrange(3))
                    time.sleep(0.001 if aims else 0.02)
                    if not aims and chance.random() < 0.2:
                        life.scrape()
                time.sleep(chance.uniform(0, 0.004))
            finally:
                life.kill()
            mid_write += is_writing()
        write(len(writes))
        life = kills.Life(folder, history=HISTORY)
        comparing = get_context("fork").Process(target=_compare, args=(folder,))
        try:
            comparing.start()
            comparing.join()
        finally:
            life.kill()
        assert comparing.exitcode == 0, "the live history differs from the offline one"
    return Counter({"kills": count, "kills that left a half-written file": mid_write})


if __name__ == "__main__":
    of_records("steps", [])  # so that each forked daemon starts at once
    if status := run_seeds(one_run, **vars(parse_arguments(__doc__, count=100, processes=1))):
        sys.exit(status)
    print("In each run, every row is there once.")
