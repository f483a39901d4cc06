import sys
from pathlib import Path
from typing import Any

import click

from ._options import EXISTING, config_from, counter_mhz_option, daemon_options, explained


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=EXISTING)
@click.option("--run", metavar="NAME", help="Only this run's spikes and advice.")
@click.option("--rank", type=int, metavar="N", help="Only this rank's.")
@click.option("--step", type=int, metavar="N", help="Only this step's.")
@click.option(
    "--traces", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Write each one's trace."
)
@click.option(
    "--advice/--no-advice", default=None, help="Only the advice, or only the spikes.  [default: both, but see --json]"
)
@click.option("--stages", type=click.IntRange(1, 10**6), metavar="P", help="The pipeline's, for its ideal bubble.")
@click.option("--microbatches", type=click.IntRange(1, 10**6), metavar="M", help="In one step, likewise.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object for each spike, or with --advice for each run."
)
@counter_mhz_option
@daemon_options
def explain(
    paths: tuple[Path, ...],
    run: str | None,
    rank: int | None,
    step: int | None,
    traces: Path | None,
    advice: bool | None,
    stages: int | None,
    microbatches: int | None,
    as_json: bool,
    file: Path | None,
    **options: Any,
) -> None:
    """Say why steps were slow, and give advice: for the captures under each PATH, or else for a running daemon."""
    from ...stream.costs.pipeline import Shape
    from ..commands import explain as work
    from ..server.client import Client

    if advice and traces:
        raise click.UsageError("--traces writes the traces of spikes, which --advice leaves out")
    with_advice = not as_json if advice is None else advice
    choice, shape = work.Choice(run, rank, step), Shape(stages, microbatches)
    with explained():
        config = config_from(file, **options)
        source = (
            work.FromCaptures(paths, config, choice, with_advice)
            if paths
            else work.FromDaemon(Client(config.running_state_folder), choice)
        )
        if not advice and not work.show_spikes(source, choice, as_json, traces):
            click.echo(work.no_spikes(source.judged_any), err=True)
        if with_advice:
            work.show_advice(source.advice(shape), as_json)
        sys.exit(0 if source.all_well else 1)
