"""Gives the engine the files that it cannot read as a stream: databases, and large traces in parallel."""

import errno
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from ...stream.formats.importing.importer import Access
from ..discovery.sources import Source
from ..system.cores import spare_cores
from ..system.process_pool import map_in_order
from ..system.safe_open import open_plain

CHUNK_BYTES = 8 << 20
LEAST_CHUNKS = 4  # a smaller file is not worth the start of the workers
MOST_JOBS = 8  # putting the results together takes about an eighth of the time

R = TypeVar("R")


def access(source: Source, stack: ExitStack, jobs: int | None) -> Access:
    """With any `jobs` but 1, large traces are decoded in worker processes, which end with `stack`."""
    return Access(
        open=lambda name: open(open_plain(source.folder / name), "rb"),
        connect=lambda name: _connect(source.folder / name),
        exists=lambda name: os.path.lexists(source.folder / name),
        alone=bool(source.file),
        spread=None if jobs == 1 else lambda name, work: _in_parallel(stack, source.folder / name, work, jobs),
    )


def _in_parallel(stack: ExitStack, path: Path, work: Callable[[int, bytes], R | None], jobs: int | None) -> Iterator[R]:
    """Calls `work` with each chunk's offset and bytes. A chunk that fails is left out, and the caller decodes it."""
    try:
        descriptor = open_plain(path)
    except OSError:
        return
    stack.callback(os.close, descriptor)
    offsets = range(0, os.fstat(descriptor).st_size, CHUNK_BYTES)
    if len(offsets) < LEAST_CHUNKS or (jobs := min(jobs or spare_cores(), MOST_JOBS)) == 1:
        return
    # The workers end with the last result, or with `stack` if the caller stops early.
    with stack.enter_context(ExitStack()) as pool:
        results = map_in_order(lambda at: work(at, os.pread(descriptor, CHUNK_BYTES, at)), offsets, jobs)
        for result in pool.enter_context(results):
            if result is not None and not isinstance(result, OSError):
                yield result


def _connect(path: Path) -> sqlite3.Connection:
    with open(open_plain(path), "rb") as checked:
        before = _times_open(checked.fileno())
        # `immutable` takes no lock and makes no file beside it, so the writer never waits for us.
        connection = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)
        # SQLite opens by name, and a link may have taken the file's place since.
        if _times_open(checked.fileno()) <= before:
            connection.close()
            raise PermissionError(errno.EPERM, "it was replaced while it was being opened", str(path))
    connection.text_factory = lambda text: text.decode(errors="replace")
    connection.execute("PRAGMA trusted_schema = OFF")
    return connection


def _times_open(descriptor: int) -> int:
    """How many of this process's descriptors refer to the same file."""
    own, count = os.fstat(descriptor), 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            count += os.path.samestat(own, os.fstat(int(name)))
    return count
