"""What `stepwatch analyze` prints, and when it fails."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import click
import msgspec

from ..analysis import Analysis, OnProgress, find_captures
from ..config import Config
from ..discovery.not_found_message import none_found
from ..discovery.skipped import Skipped
from ..discovery.sources import Source, require_outside_captures
from ..reading.finalize import wanted_folder
from ..reading.output_options import options_of
from ..system.process_pool import stream_in_order
from ..system.safe_text import describe, printable
from .progress import ProgressBar

# Exports make millions of short-lived objects. With several captures, each must be freed soon after its end.
LONE_CAPTURE_GC_OBJECTS = 50_000


class Verdict(NamedTuple):
    lines: list[str]
    is_sound: bool

    def tell(self) -> bool:
        sys.stdout.flush()
        for line in self.lines:
            say(line)
        return self.is_sound


def analyze_paths(
    paths: Sequence[Path], config: Config, output: str | None, as_json: bool, jobs: int | None = None
) -> bool:
    """Returns whether all went well."""
    if output:
        require_outside_captures("--output", Path(output).resolve())
    options_of(config)
    sources, all_found = sources_under(paths)
    gc.freeze()  # collections, the one at exit too, then pass over the modules
    if len(sources) == 1:
        gc.set_threshold(LONE_CAPTURE_GC_OBJECTS)
    with stream_in_order(
        lambda source: _analyze(source, config, output, as_json, jobs if len(sources) == 1 else 1),
        sources,
        jobs,
        group=lambda source: wanted_folder(source, config) if output else None,
    ) as results:
        return all([all_found, *map(_print, sources, results)])


def sources_under(paths: Sequence[Path]) -> tuple[list[Source], bool]:
    """The captures, and whether each path could be searched and held one. It says so if not."""
    errors: list[str] = []
    sources: dict[Path, Source] = {}

    def on_skip(skipped: Skipped) -> None:
        errors.append(str(skipped)) if skipped.error else say(f"note: {skipped}")

    for path in paths:
        found = find_captures(path, on_skip)
        sources |= {source.key: source for source in found}
        if not found:
            errors.append(f"{path}: {none_found(path)}")
    for error in errors:
        say(f"error: {error}")
    return list(sources.values()), not errors


def _analyze(
    source: Source, config: Config, output: str | None, as_json: bool, jobs: int | None
) -> Iterator[bytes | str | Verdict]:
    """What is to be printed. This may run in a worker process."""
    with ExitStack() as stack:
        analysis = Analysis(source, config, output, _progress(stack, as_json), jobs=jobs)
        if as_json:
            yield from (msgspec.json.encode(analysis.reading.record(step)) + b"\n" for step in analysis)
        else:
            from .analyze_table import Rows, steps_table

            rows = Rows(analysis)
            stack.close()
            yield steps_table(analysis.reading, rows)
    yield verdict_on(analysis)


def _print(source: Source, parts: Iterator[bytes | str | Verdict]) -> bool:
    is_sound = False
    try:
        for part in parts:
            if isinstance(part, bytes):
                sys.stdout.buffer.write(part)
            elif isinstance(part, str):
                sys.stdout.write(part)
            else:
                is_sound = part.tell()
    except BrokenPipeError:
        raise
    except OSError as error:
        say(f"error: {source.folder}: {describe(error)}")
    return is_sound


def report_capture(analysis: Analysis) -> bool:
    """Prints what was wrong with it, and returns whether nothing was."""
    return verdict_on(analysis).tell()


def verdict_on(analysis: Analysis) -> Verdict:
    assert analysis.manifest
    source, problems = analysis.reading.source, analysis.manifest.problems
    lines = [f"note: {source.name}: {note}" for note in analysis.manifest.notes]
    lines += (f"error: {source.folder}/{each}" + f" ({each.count} times)" * (each.count > 1) for each in problems)
    if analysis.folder:
        lines.append(f"wrote {analysis.folder}")
    return Verdict(lines, not problems)


def _progress(stack: ExitStack, as_json: bool) -> OnProgress:
    # Lines of JSON on the same terminal would tear the bar.
    if not sys.stderr.isatty() or (as_json and sys.stdout.isatty()):
        return lambda *_: None
    return stack.enter_context(closing(ProgressBar()))


def say(text: str) -> None:
    click.echo(printable(text), err=True)
