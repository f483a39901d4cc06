"""The command line that the seeded soak tests share."""

import argparse
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context


def parse_arguments(description, count, processes):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int, nargs="?", default=count, help=f"how many seeds; by default {count}")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed; by default 0")
    parser.add_argument("processes", type=int, nargs="?", default=processes, help=f"by default {processes}")
    return parser.parse_args()


def run_seeds(one_run, count, first=0, processes=1):
    """Calls `one_run` with each seed, and adds up the Counters that it returns. Returns the exit status."""
    began, seeds, attempt = time.monotonic(), range(first, first + count), partial(_attempt, one_run)
    if processes == 1:
        totals = sum(map(attempt, seeds), Counter())
    else:
        with ProcessPoolExecutor(processes, get_context("fork")) as pool:
            totals = sum(pool.map(attempt, seeds), Counter())
    failed = totals.pop("failed", 0)
    counts = ", ".join(f"{name}: {number}" for name, number in sorted(totals.items()))
    print(f"{count} runs in {time.monotonic() - began:.0f} s, {failed} failed. {counts}")
    return int(failed > 0)


def _attempt(one_run, seed):
    try:
        return one_run(seed)
    except AssertionError as error:
        print(f"seed {seed} failed: {str(error)[:900]}", flush=True)
    except Exception:
        print(f"seed {seed} failed: {traceback.format_exc(limit=-6)}", flush=True)
    return Counter(failed=1)
