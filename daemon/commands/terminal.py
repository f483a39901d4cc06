"""The console and the table style that the commands share."""

from rich import box
from rich.console import Console
from rich.table import Table


def console() -> Console:
    """A pipe has no width, so nothing is wrapped for it."""
    screen = Console(highlight=False, markup=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 200
    return screen


def table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
