from contextlib import suppress
from pathlib import Path

import click

from ._options import config_from, daemon_options, explained


@click.command()
@daemon_options
@click.option("--watch", is_flag=True, help="Keep the table up to date.")
def status(file: Path | None, state: str | None, watch: bool) -> None:
    """Show a running daemon's series and captures."""
    from ..commands.status import show_status
    from ..server.client import Client

    with explained(), suppress(KeyboardInterrupt):
        show_status(Client(config_from(file, state=state).running_state_folder), watch)
