"""`stepwatch analyze`: prints the steps of finished captures, and writes their final files."""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec

from ..analysis import Analysis, OnProgress
from ..config import Config
from ..discovery.names import later_windows
from ..discovery.sources import Source, require_outside_captures
from ..reading.finalize import wanted_folder
from ..reading.output_options import options_of
from .inputs import Inputs, Report, report_on
from .progress import ProgressBar

# Exports make millions of short-lived objects. With several captures, each must be freed soon after its end.
LONE_CAPTURE_GC_OBJECTS = 50_000


def analyze_paths(
    paths: Sequence[Path], config: Config, output: str | None, as_json: bool, jobs: int | None = None
) -> int:
    """Returns the exit status."""
    if output:
        require_outside_captures("--output", Path(os.path.realpath(output)))
    options_of(config)
    inputs = Inputs()
    sources = inputs.find(paths)
    gc.freeze()  # no collection, not even the one at exit, then has to walk the modules
    if len(sources) == 1:
        gc.set_threshold(LONE_CAPTURE_GC_OBJECTS)
    # Users run this command to find damage. So a cut file is excused only in a job that records window after window.
    may_be_open = later_windows(sources)

    def work(source: Source) -> Iterator[bytes | str | Report]:
        with ExitStack() as stack:
            analysis = Analysis(
                source, config, output, _progress(stack, as_json), jobs=jobs if len(sources) == 1 else 1
            )
            if as_json:
                yield from (msgspec.json.encode(analysis.reading.record(step)) + b"\n" for step in analysis)
            else:
                from .analyze_table import Rows, steps_table

                rows = Rows(analysis)
                stack.close()
                yield steps_table(analysis.reading, rows)
        yield report_on(analysis, source in may_be_open)

    inputs.read(sources, work, _print, jobs, group=lambda source: wanted_folder(source, config) if output else None)
    return inputs.exit_status


def _print(part: bytes | str) -> None:
    if isinstance(part, bytes):
        sys.stdout.buffer.write(part)
    else:
        sys.stdout.write(part)


def _progress(stack: ExitStack, as_json: bool) -> OnProgress:
    # Lines of JSON on the same terminal would tear the bar.
    if not sys.stderr.isatty() or (as_json and sys.stdout.isatty()):
        return lambda *_: None
    return stack.enter_context(closing(ProgressBar()))
