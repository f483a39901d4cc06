"""Feeds damaged captures to each family of parsers, and fails on any crash or hang.

Real captures are among the seeds if STEPWATCH_CAPTURES is set. A failure repeats only with the same seeds.
"""

import argparse
import os
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from itertools import count, islice
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each thread takes address space
sys.path.insert(0, str(Path(__file__).parent.parent))

from support.files import write_files
from support.fuzzing import FAMILIES, case, run, seeds

HANG_SECONDS = 20  # a case takes some tens of milliseconds
ADDRESS_SPACE_BYTES = 1 << 30


class Hang(BaseException):
    """No `except` of the product's can catch it."""


def _ring(*_):
    raise Hang(f"no end after {HANG_SECONDS} s")


def failure_of(files):
    signal.alarm(HANG_SECONDS)
    try:
        run(files)
    except (Exception, Hang) as error:
        return error
    finally:
        signal.alarm(0)
    return None


def fuzz(family, options):
    """Returns the number of failures. Those of one type at one line are shown once."""
    began, cases, failures = time.monotonic(), 0, Counter()
    for number in islice(count(options.first), options.cases):
        if options.cases is None and time.monotonic() - began >= options.seconds:
            break
        files, cases = case(family, options.seed, number), cases + 1
        if error := failure_of(files):
            last = traceback.extract_tb(error.__traceback__)[-1]
            failures[kind := (type(error), last.filename, last.lineno)] += 1
            if failures[kind] == 1:
                traceback.print_exception(error, limit=-4, file=sys.stdout)
                again = f"{sys.argv[0]} {family} --seed {options.seed} --first {number} --cases 1"
                print(f"To repeat it: python {again}\n", flush=True)
            if options.keep:
                write_files(options.keep / f"{family}-{options.seed}-{number}", files)
    unseeded = ", ".join(format for format in FAMILIES[family] if format not in seeds())
    summary = f"{family}: {cases} cases, {time.monotonic() - began:.0f} s, {failures.total()} failures"
    print(summary + f" (no seed for {unseeded})" * bool(unseeded), flush=True)
    return failures.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="PARSER", help=f"of {', '.join(FAMILIES)}; by default all")
    parser.add_argument("--seconds", type=float, default=600, help="for each family")
    parser.add_argument("--cases", type=int, help="for each family, in place of --seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--keep", type=Path, help="a folder for the captures that fail")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"{', '.join(sorted(unknown))} is not one of {', '.join(FAMILIES)}")
    seeds()
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
    signal.signal(signal.SIGALRM, _ring)
    return int(sum(fuzz(family, options) for family in options.families or FAMILIES) > 0)


if __name__ == "__main__":
    sys.exit(main())
