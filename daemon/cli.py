"""The `stepwatch` command. Each subcommand imports what it needs, so that all of them start quickly."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from .config import DEFAULT_LISTEN, Config, ConfigError, level_number, load
from .text import describe, printable

F = TypeVar("F", bound=Callable[..., Any])

# click would ask access(), which denies what CAP_DAC_READ_SEARCH allows.
_FOLDER = click.Path(file_okay=False, readable=False)
_EXISTING_FOLDER = click.Path(exists=True, file_okay=False, readable=False, path_type=Path)
_EXISTING = click.Path(exists=True, readable=False, path_type=Path)
_config_file = click.option(
    "--config", "file", type=click.Path(readable=False, path_type=Path), metavar="FILE", help="A TOML file."
)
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


def _level(context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    with _explained():
        return None if value is None else level_number(value)


def _engine_options(command: F) -> F:
    for option in (
        click.option(
            "--max-trace-mb",
            type=click.FloatRange(0, 10**9, min_open=True),
            callback=_finite,
            metavar="MB",
            help="Split a larger trace at step edges.  [default: 500]",
        ),
        click.option("--indent", is_flag=True, default=None, help="Indent the JSON files."),
        click.option("--gzip", is_flag=True, default=None, help="Zip the trace."),
        click.option(
            "--files",
            multiple=True,
            callback=lambda context, option, names: names or None,
            metavar="NAME,...",
            help="Write only these, such as trace_view,kernel_details.",
        ),
        click.option("--level", callback=_level, metavar="0|1|2", help="Write no more than this profiler level gives."),
        click.option("--steps", metavar="3,5-7", help="Only these steps."),
        click.option(
            "--trace-format",
            type=click.Choice(["chrome", "vendor"], case_sensitive=False),
            help="chrome (the default) suits Perfetto; vendor is a bare array with epoch times.",
        ),
        _counter_mhz,
        _config_file,
    ):
        command = option(command)
    return command


def _daemon_options(command: F) -> F:
    state = click.option(
        "--state", type=_FOLDER, metavar="DIR", help="The daemon's folder, where its address and token are."
    )
    return _config_file(state(command))


def _config(file: Path | None, **options: Any) -> Config:
    return (load(file) if file else Config()).changed(**options)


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


def _run_options(command: F) -> F:
    for option in (
        _engine_options,
        click.option(
            "--worker",
            "workers",
            multiple=True,
            callback=lambda context, option, names: names or None,
            metavar="PATTERN",
            help="Only the captures of these workers, such as {hostname} or node1*.",
        ),
        click.option(
            "--state", type=_FOLDER, metavar="DIR", help="The daemon's folder.  [default: ~/.local/state/stepwatch]"
        ),
        click.option("--output", type=_FOLDER, metavar="DIR", help="Where final files go.  [default: STATE/output]"),
        _listen,
        click.argument("folders", metavar="[DIR]...", nargs=-1, type=_FOLDER),
    ):
        command = option(command)
    return command


def _run_config(folders: tuple[str, ...], file: Path | None, **options: Any) -> Config:
    from .choices import options_of

    config = _config(file, **options)
    options_of(config)
    config = config.changed(watch=config.watch + folders)
    if not config.watch:
        raise ConfigError("there is nothing to watch: name a DIR, or set watch in the config")
    return config


@main.command()
@_run_options
def run(**options: Any) -> None:
    """Watch each DIR for captures, serve their metrics, and write their final files.

    SIGHUP reads the config again.
    """
    from .process import run_daemon

    with _explained():
        run_daemon(_run_config(**options), read_config=lambda: _run_config(**options))


@main.command()
@_run_options
def check(**options: Any) -> None:
    """Say what would go wrong if `run` were given the same arguments, and how to fix it.

    Exits with 1 if there is an error, and with 2 if the config is bad.
    """
    from .check_command import check_setup

    with _explained():
        sys.exit(0 if check_setup(_run_config(**options)) else 1)


@main.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=_EXISTING)
@click.option("--output", type=_FOLDER, metavar="DIR", help="Write the final files there.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each step.")
@_engine_options
def analyze(paths: tuple[Path, ...], output: str | None, as_json: bool, file: Path | None, **options: Any) -> None:
    """Print the steps of the captures under each PATH, or of the one file that it is.

    Exits with 1 if a capture is damaged or none is found.
    """
    from .analyze_command import analyze_paths

    with _explained():
        sys.exit(0 if analyze_paths(paths, _config(file, **options), output, as_json) else 1)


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


@main.command()
@_daemon_options
@click.option("--watch", is_flag=True, help="Keep the table up to date.")
def status(file: Path | None, state: str | None, watch: bool) -> None:
    """Show a running daemon's series and captures."""
    from .access import Client
    from .status_command import show_status

    with _explained(), suppress(KeyboardInterrupt):
        show_status(Client(_config(file, state=state).running_state_folder), watch)


@main.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=_EXISTING)
@click.option("--run", metavar="NAME", help="Only this run's spikes.")
@click.option("--rank", type=int, metavar="N", help="Only this rank's.")
@click.option("--step", type=int, metavar="N", help="Only this step's.")
@click.option(
    "--traces", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Write each one's trace."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each spike.")
@_counter_mhz
@_daemon_options
def explain(
    paths: tuple[Path, ...],
    run: str | None,
    rank: int | None,
    step: int | None,
    traces: Path | None,
    as_json: bool,
    file: Path | None,
    **options: Any,
) -> None:
    """Say why steps were slow: in the captures under each PATH, or else in a running daemon."""
    from .access import Client
    from .explain_command import Choice, FromCaptures, from_daemon, no_spikes, show_spikes

    with _explained():
        config = _config(file, **options)
        captures = FromCaptures(paths, config) if paths else None
        spikes = captures or from_daemon(Client(config.running_state_folder))
        if not show_spikes(spikes, Choice(run, rank, step), as_json, traces):
            click.echo(no_spikes(captures is None or captures.judged_any), err=True)
        sys.exit(0 if captures is None or captures.all_well else 1)


@main.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace files that differ from the packaged ones.")
def assets(folder: Path, force: bool) -> None:
    """Write the Prometheus rules, Grafana dashboards, systemd unit and container files to DIR."""
    from .assets_command import write_assets

    with _explained():
        for path in write_assets(folder, force):
            click.echo(printable(path))
