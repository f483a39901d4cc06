import sys
from pathlib import Path
from typing import Any

import click

from ._options import (
    EXISTING,
    config_from,
    counter_mhz_option,
    daemon_options,
    explained,
)


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=EXISTING)
@click.option("--run", metavar="NAME", help="Only this run's spikes.")
@click.option("--rank", type=int, metavar="N", help="Only this rank's.")
@click.option("--step", type=int, metavar="N", help="Only this step's.")
@click.option(
    "--traces", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Write each one's trace."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each spike.")
@counter_mhz_option
@daemon_options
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
    from ..access import Client
    from ..explain_command import Choice, FromCaptures, from_daemon, no_spikes, show_spikes

    with explained():
        config = config_from(file, **options)
        captures = FromCaptures(paths, config) if paths else None
        spikes = captures or from_daemon(Client(config.running_state_folder))
        if not show_spikes(spikes, Choice(run, rank, step), as_json, traces):
            click.echo(no_spikes(captures is None or captures.judged_any), err=True)
        sys.exit(0 if captures is None or captures.all_well else 1)
