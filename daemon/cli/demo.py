import click

from ..config import Config
from ._options import FOLDER, explained, finite, listen_option


@click.command()
@listen_option
@click.option("--output", type=FOLDER, metavar="DIR", help="Keep the final files there.")
@click.option("--seconds", type=click.FloatRange(0, 10**9), callback=finite, metavar="N", help="Stop after this long.")
def demo(listen: str | None, output: str | None, seconds: float | None) -> None:
    """Run the daemon on a simulated pipeline-parallel job that has a fault now and then."""
    from ..commands.demo import run_demo

    with explained():
        run_demo(Config().changed(listen=listen, output=output), seconds)
