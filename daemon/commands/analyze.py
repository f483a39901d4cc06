"""`stepwatch analyze`: prints the steps of finished captures, and writes their final files."""

import gc
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

import msgspec

from ..analysis import Analysis, OnProgress
from ..config import Config
from ..discovery.sources import Source, require_outside_captures
from ..reading.finalize import MAX_NAME_BYTES, wanted_folder
from ..reading.output_options import options_of
from .inputs import Inputs, Report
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
        yield inputs.report_on(analysis)

    inputs.read(sources, work, _print, jobs, group=(_sharing_a_folder(sources, config) if output else {}).get)
    return inputs.exit_status


def _sharing_a_folder(sources: Sequence[Source], config: Config) -> dict[Source, tuple[str, str]]:
    """The captures that may ask for the same output folder, each with that folder. They must be written in order."""
    alike = defaultdict(list)
    for source in sources:
        alike[wanted_folder(source, config)].append(source)
    sharing: dict[Source, tuple[str, str]] = {}
    for folder, own in alike.items():
        # `trace` may get the folder `trace-2`, but `trace-1` and `trace-2` never compete.
        names = sorted(os.fsencode(source.name.casefold())[:MAX_NAME_BYTES] + b"-" for source in own)
        if any(later.startswith(earlier) for earlier, later in pairwise(names)):
            sharing |= dict.fromkeys(own, folder)
    return sharing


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
