import gc
from typing import Any

import click

from ._options import (
    explained,
    run_config,
    run_options,
)


@click.command()
@run_options
def run(**options: Any) -> None:
    """Watch each DIR for captures, serve their metrics, and write their final files.

    SIGHUP reads the config again.
    """
    from ..process import run_daemon

    # No collection need walk the modules again, with scrapes waiting for it.
    gc.freeze()
    with explained():
        run_daemon(run_config(**options), read_config=lambda: run_config(**options))
