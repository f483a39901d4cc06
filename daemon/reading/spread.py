"""Spreads the decoding of one large file over the cores."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from ..discovery.paths import open_plain
from ..system.cores import spare_cores
from ..system.process_pool import map_in_order

STRETCH_BYTES = 8 << 20
LEAST_STRETCHES = 4
MOST_JOBS = 8  # putting the results together takes about an eighth of the time

R = TypeVar("R")


def spread(stack: ExitStack, path: Path, work: Callable[[int, bytes], R | None], jobs: int | None) -> Iterator[R]:
    """What `work` makes of each stretch, given its offset. A stretch that fails is left out: it is read in order."""
    try:
        descriptor = open_plain(path)
    except OSError:
        return
    stack.callback(os.close, descriptor)
    offsets = range(0, os.fstat(descriptor).st_size, STRETCH_BYTES)
    if len(offsets) < LEAST_STRETCHES or (jobs := min(jobs or spare_cores(), MOST_JOBS)) == 1:
        return
    pool = stack.enter_context(ExitStack())
    with pool:
        results = map_in_order(lambda at: work(at, os.pread(descriptor, STRETCH_BYTES, at)), offsets, jobs)
        yield from (each for each in pool.enter_context(results) if not (each is None or isinstance(each, OSError)))
