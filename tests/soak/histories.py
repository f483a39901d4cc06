"""Random file histories, against a simple model. Usage: python tests/soak/histories.py [COUNT [FIRST_SEED]]

The model: each job's steps count once, from when their marks are on the disk and the daemon has looked. The daemon's
loop runs in this process, on real files, with a clock that skips its waits.
"""

import logging
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.daemon.config import Config
from stepwatch.daemon.live.loop import Service
from stepwatch.daemon.live.state_db import StateFile
from support.commands import Results
from support.files import append, torch_range

STEPS = 12
OP_RANGE = "FRAMEWORK/torch.op_range"
MOVES = "append", "append", "append", "delete", "replace", "move", "shrink", "restart", "move while down"


class Recording:
    """One job's op_range, and how much of it has been written."""

    def __init__(self, number):
        starts = [10**9 * (number + 1) + 1000 * step for step in range(STEPS)]
        steps = [
            torch_range("op", at + 10, at + 20) + torch_range(f"ProfilerStep#{n}", at, at + 900)
            for n, at in enumerate(starts)
        ]
        self.data, self.ends, self.size = b"".join(steps), list(accumulate(map(len, steps))), 0

    def more(self, count):
        self.size, before = min(len(self.data), self.size + count), self.size
        return self.data[before : self.size]

    @property
    def steps(self):
        return sum(end <= self.size for end in self.ends)


class History:
    def __init__(self, folder, seed):
        self.folder, self.chance, self.skipped = folder, random.Random(seed), 0.0
        self.config = Config(
            watch=(str(folder / "in"),),
            state=str(folder / "state"),
            output=str(folder / "out"),
            counter_mhz=1000,
            rescan_seconds=0.1,
            quiet_seconds=self.chance.choice((3, 300)),
        )
        self.jobs, self.capture, self.service = [Recording(0)], folder / "in/job/capture0", None
        for name in ("state", "in/job"):
            (folder / name).mkdir(parents=True)

    def start(self):
        self.service = Service(self.config, StateFile(self.config.state_folder))

    def stop(self):
        """Whatever was not saved is lost, as after a kill."""
        self.service.registry.state.close()
        self.service.registry.save = lambda: None
        self.service.stopping.set()
        self.service.run()

    def settle(self, rounds=5):
        for _ in range(rounds):
            self.skipped += 0.6
            while not self.service.run_round():
                pass

    def count(self):
        return sum(series.steps for series in self.service.registry.series.values())

    def write(self, count):
        append(self.capture / OP_RANGE, self.jobs[-1].more(count))

    def take(self, move):
        if move in ("append", "shrink"):
            self.write(self.chance.randrange(1, 600))
        if move == "shrink":
            self.shrink_once()
        elif move == "delete":
            shutil.rmtree(self.capture)
            self.settle(self.chance.choice((0, 1, 5)))
            self.jobs.append(Recording(len(self.jobs)))
            self.write(self.chance.randrange(600))
        elif move == "replace":
            self.jobs.append(Recording(len(self.jobs)))
            (spare := self.folder / "spare").write_bytes(self.jobs[-1].more(self.chance.randrange(2000)))
            spare.replace(self.capture / OP_RANGE)
        elif move != "append":
            if move != "move":
                self.stop()
            if move != "restart":
                self.capture = self.capture.rename(self.capture.with_name(f"capture{self.chance.getrandbits(32)}"))
            if move != "move":
                self.start()

    def shrink_once(self):
        """As an NFS client's cached attributes can."""
        inode, less = (self.capture / OP_RANGE).stat().st_ino, self.chance.randrange(self.jobs[-1].size)

        def stale(real):
            def answer(*arguments, **options):
                status = real(*arguments, **options)
                if status.st_ino != inode:
                    return status
                times = {name: getattr(status, name) for name in dir(status) if name.endswith("_ns")}
                return os.stat_result((*status[:6], less, *status[7:]), times)

            return answer

        with mock.patch("os.fstat", stale(os.fstat)), mock.patch("os.lstat", stale(os.lstat)):
            self.settle(1)

    def run(self):
        moves = self.chance.choices(MOVES, k=self.chance.randint(3, 8))
        self.write(self.chance.randrange(600))
        for done, move in enumerate(["append", *moves]):
            self.take(move)
            self.settle(self.chance.choice((5, 5, 9)))
            assert self.count() == sum(job.steps for job in self.jobs), f"{self.count()} steps after {moves[:done]}"
        self.write(len(self.jobs[-1].data))
        append(self.capture / "profiler_info.json", b"{}")
        self.settle()
        assert self.count() == sum(job.steps for job in self.jobs), f"{self.count()} steps at the end of {moves}"
        list(Analysis(*find_captures(self.capture), self.config, self.folder / "offline"))
        (offline,) = Results.under(self.folder / "offline")
        assert offline.contents() in [each.contents() for each in Results.under(self.folder / "out")], (
            f"files after {moves}"
        )
        return moves


def one_history(seed):
    with ExitStack() as stack:
        history, monotonic = (
            History(Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve(), seed),
            time.monotonic,
        )
        stack.enter_context(mock.patch("time.monotonic", lambda: monotonic() + history.skipped))
        history.start()
        stack.callback(history.stop)
        return history.run()


def main(count=5000, first=0):
    moves, failures = Counter(), 0
    for seed in range(first, first + count):
        try:
            moves.update(one_history(seed))
        except AssertionError as error:
            failures += 1
            print(f"seed {seed} failed: {error}", flush=True)
    print(f"{count} histories, {failures} failed: {dict(moves)}")
    return int(failures > 0)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sys.exit(main(*map(int, sys.argv[1:])))
