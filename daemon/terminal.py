from rich.console import Console


def console() -> Console:
    """A pipe has no width, so nothing is wrapped for it."""
    screen = Console(highlight=False, markup=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 200
    return screen
