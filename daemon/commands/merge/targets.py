"""The two files that are written must harm no capture."""

import os
from collections.abc import Sequence
from pathlib import Path

from ....stream.formats.common.unzip import plain_name
from ...config import ConfigError
from ...discovery.paths import is_input
from ...discovery.sources import Source, require_outside_captures
from ...discovery.trace_files import traces_among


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
