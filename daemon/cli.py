"""The `stepwatch` command. Each subcommand imports what it needs, so that all of them start quickly."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from .config import DEFAULT_LISTEN, Config, ConfigError, load
from .text import describe, printable

F = TypeVar("F", bound=Callable[..., Any])

_FOLDER = click.Path(file_okay=False)
_EXISTING_FOLDER = click.Path(exists=True, file_okay=False, readable=False, path_type=Path)
_listen = click.option("--listen", metavar="HOST:PORT", help=f"Where to serve.  [default: {DEFAULT_LISTEN}]")


def _finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value != value:
        raise click.BadParameter("it is not a number")
    return value


_counter_mhz = click.option(
    "--counter-mhz",
    type=click.FloatRange(1, 100_000),
    callback=_finite,
    metavar="MHZ",
    help="The frequency of op_range's counter, for captures with no clock anchor.",
)


def _engine_options(command: F) -> F:
    trace_format = click.option(
        "--trace-format",
        type=click.Choice(["chrome", "vendor"], case_sensitive=False),
        help="chrome (the default) suits Perfetto; vendor is a bare array with epoch times.",
    )
    config = click.option("--config", "file", type=click.Path(path_type=Path), metavar="FILE", help="A TOML file.")
    return config(_counter_mhz(trace_format(command)))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise click.UsageError(printable(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise click.ClickException(printable(describe(error))) from None


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stepwatch")
def main() -> None:
    """Live step metrics and traces from MindSpore, torch_npu and msprof captures."""
    # numpy's BLAS would start a thread for each of a training host's cores, and we never call it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@main.command()
@click.argument("folders", metavar="[DIR]...", nargs=-1, type=_FOLDER)
@_listen
@click.option("--output", type=_FOLDER, metavar="DIR", help="Where final files go.  [default: STATE/output]")
@click.option("--state", type=_FOLDER, metavar="DIR", help="The daemon's folder.  [default: ~/.local/state/stepwatch]")
@_engine_options
def run(folders: tuple[str, ...], file: Path | None, **options: Any) -> None:
    """Watch each DIR for captures, serve their metrics, and write their final files."""
    from .process import run_daemon

    with _explained():
        config = load(file) if file else Config()
        config = config.changed(watch=config.watch + folders, **options)
        if not config.watch:
            raise ConfigError("there is nothing to watch: name a DIR, or set watch in the config")
        run_daemon(config)


@main.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=_EXISTING_FOLDER)
@click.option("--output", type=_FOLDER, metavar="DIR", help="Write the final files there.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each step.")
@_engine_options
def analyze(paths: tuple[Path, ...], output: str | None, as_json: bool, file: Path | None, **options: Any) -> None:
    """Print the steps of the captures under each PATH.

    Exits with 1 if a capture is damaged or none is found.
    """
    from .analyze_command import analyze_paths

    with _explained():
        sys.exit(
            0 if analyze_paths(paths, (load(file) if file else Config()).changed(**options), output, as_json) else 1
        )


@main.command()
@click.argument("capture", type=_EXISTING_FOLDER)
@click.argument("dest", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--speed",
    type=click.FloatRange(0, min_open=True),
    callback=_finite,
    default=1.0,
    metavar="X",
    help="How many times faster than it was recorded.  [default: 1]",
)
@_counter_mhz
def replay(capture: Path, dest: Path, speed: float, counter_mhz: float | None) -> None:
    """Write CAPTURE's raw files into DEST, in the order and at the pace of the profiler."""
    from .replay import replay_captures

    with _explained():
        for folder in replay_captures(capture, dest, speed, counter_mhz):
            click.echo(f"wrote {printable(folder)}", err=True)


@main.command()
@_listen
@click.option("--output", type=_FOLDER, metavar="DIR", help="Keep the final files there.")
@click.option("--seconds", type=click.FloatRange(0, 10**9), callback=_finite, metavar="N", help="Stop after this long.")
def demo(listen: str | None, output: str | None, seconds: float | None) -> None:
    """Run the daemon on a simulated pipeline-parallel job that has a fault now and then."""
    from .demo import run_demo

    with _explained():
        run_demo(Config().changed(listen=listen, output=output), seconds)
