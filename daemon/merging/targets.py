"""The two files that are written. They appear whole or not at all, and harm no capture."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ...stream.formats.unzip import plain_name
from ..config import ConfigError
from ..discovery import Source, require_outside_captures
from ..layout import is_input
from ..loose_traces import traces_among
from ..own_output import SCRATCH_PREFIX


def targets(output: Path, sources: Sequence[Source]) -> tuple[Path, Path]:
    """Where the trace and the table go."""
    trace = Path(os.path.realpath(output))
    stem = plain_name(trace.name)
    table = trace.parent / f"{stem[:-5] if stem.lower().endswith('.json') else stem}.collectives.csv"
    require_outside_captures("--output", trace.parent)
    inputs = {source.key for source in sources if source.file}
    for path in (trace, table):
        if path.exists() and not path.is_file():
            raise ConfigError(f"--output: {path} is there already, and is no plain file")
        if path.with_name(plain_name(path.name)) in inputs:
            raise ConfigError(f"--output: {path} is one of the captures")
        if is_input(path.name) or traces_among(path.parent, [path.name]):
            raise ConfigError(f"--output: {path} is a profiler's file, or would be taken for one; choose another name")
    return trace, table


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read. It takes its name if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, scratch = tempfile.mkstemp(prefix=SCRATCH_PREFIX, dir=path.parent)
    try:
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        os.fsync(descriptor)
        os.replace(scratch, path)
    finally:
        os.close(descriptor)
        Path(scratch).unlink(missing_ok=True)
