"""What `stepwatch analyze` prints, and when it fails."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import click
import msgspec

from .analysis import Analysis, OnProgress, find_captures
from .choices import options_of
from .config import Config, ConfigError
from .discovery import Source, enclosing_capture
from .none_found import none_found
from .text import describe, printable


def analyze_paths(paths: Sequence[Path], config: Config, output: str | None, as_json: bool) -> bool:
    """Returns whether all went well."""
    if output and (inside := enclosing_capture(Path(output).resolve())):
        raise ConfigError(f"--output is inside the capture {inside}, which is never written to")
    options_of(config)
    sources, all_found = sources_under(paths)
    return all([all_found, *(_analyze(source, config, output, as_json) for source in sources)])


def sources_under(paths: Sequence[Path]) -> tuple[list[Source], bool]:
    """The captures, and whether each path could be searched and held one. It says so if not."""
    errors: list[str] = []
    sources: dict[Path, Source] = {}
    for path in paths:
        found = find_captures(path, on_error=lambda _, error: errors.append(describe(error)))
        sources |= {source.key: source for source in found}
        if not found:
            errors.append(f"{path}: {none_found(path)}")
    for error in errors:
        say(f"error: {error}")
    return list(sources.values()), not errors


def _analyze(source: Source, config: Config, output: str | None, as_json: bool) -> bool:
    try:
        with ExitStack() as stack:
            analysis = Analysis(source, config, output, _progress(stack, as_json))
            if as_json:
                for step in analysis:
                    sys.stdout.buffer.write(msgspec.json.encode(analysis.reading.record(step)) + b"\n")
                sys.stdout.flush()
            else:
                from .report import Rows, print_steps

                rows = Rows(analysis)
                stack.close()
                print_steps(analysis.reading, rows)
    except BrokenPipeError:
        raise
    except OSError as error:
        say(f"error: {source.folder}: {describe(error)}")
        return False
    return report_capture(analysis)


def report_capture(analysis: Analysis) -> bool:
    """Prints what was wrong with it, and returns whether nothing was."""
    assert analysis.manifest
    source = analysis.reading.source
    for note in analysis.manifest.notes:
        say(f"note: {source.name}: {note}")
    for problem in analysis.manifest.problems:
        say(f"error: {source.folder}/{problem}" + f" ({problem.count} times)" * (problem.count > 1))
    if analysis.folder:
        say(f"wrote {analysis.folder}")
    return not analysis.manifest.problems


def _progress(stack: ExitStack, as_json: bool) -> OnProgress:
    # Lines of JSON on the same terminal would tear the bar.
    if not sys.stderr.isatty() or (as_json and sys.stdout.isatty()):
        return lambda *_: None
    from .report import ProgressBar

    return stack.enter_context(closing(ProgressBar()))


def say(text: str) -> None:
    click.echo(printable(text), err=True)
