"""How far the reported start of a regression is from the true one.

Usage: python tests/benchmarks/regressions.py FIRST_SEED LAST_SEED
"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.stream.simulator import Job
from support.spikes import onset_errors

JOB = Job(stages=1, replicas=1, microbatches=1, steps=140, jitter=0.03)

if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[2]) + 1)
    for slower in (0.07, 0.1, 0.2):
        found = [each for seed in seeds for each in onset_errors(replace(JOB, seed=seed), slower, 60 + seed % 20)]
        errors, delays = zip(*found, strict=True)
        print(
            f"{slower:.0%} slower: {len(found)} of {len(seeds)} found, after {min(delays)} to {max(delays)} steps",
            f"(median {median(delays)}). Errors of the start: {dict(sorted(Counter(errors).items()))}",
            flush=True,
        )
