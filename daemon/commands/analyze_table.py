"""`analyze` on a terminal: a table of steps."""

from collections import deque
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from ...stream.results import Step
from ..reading.reader import Reading
from ..system.safe_text import printable
from . import terminal

ROWS_AT_EACH_END = 100
_TIMES = {
    "Duration": "duration_ns",
    "Compute": "compute_ns",
    "Comm": "communication_ns",
    "Bubble": "bubble_ns",
    "Free": "free_ns",
    "Overlap": "overlapped_ns",
}
_COUNTS = {"Kernels": "kernels", "Host ops": "host_ops"}


class Rows:
    """The first and last steps of a capture, and the means of all."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.first: list[Step] = []
        self.last: deque[Step] = deque(maxlen=ROWS_AT_EACH_END)
        self.count = 0
        self.reasons: dict[str, None] = {}
        self._sums = {name: [0, 0] for name in (_TIMES | _COUNTS).values()}
        for step in steps:
            (self.first if self.count < ROWS_AT_EACH_END else self.last).append(step)
            self.count += 1
            if step.missing and not step.complete:
                self.reasons[step.missing] = None
            for name, total in self._sums.items():
                if (value := getattr(step, name)) is not None:
                    total[:] = total[0] + value, total[1] + 1

    def means(self) -> dict[str, float | None]:
        return {name: total / count if count else None for name, (total, count) in self._sums.items()}


def steps_table(reading: Reading, rows: Rows) -> str:
    console = terminal.console()
    with console.capture() as printed:
        _print_steps(console, reading, rows)
    return printed.get()


def _print_steps(console: Console, reading: Reading, rows: Rows) -> None:
    facts = {"run": reading.named.run, "worker": reading.worker, "rank": reading.rank}
    title = Text(printable(reading.source.name), "bold")
    title.append(
        "".join(f"  {key} {printable(value)}" for key, value in facts.items() if value is not None), "not bold dim"
    )
    console.print(title, soft_wrap=True)
    if not rows.count:
        console.print("no steps\n")
        return
    table = terminal.table()
    for heading in ("Dev", "Step", *(f"{name}\nms" for name in _TIMES), *(name.replace(" ", "\n") for name in _COUNTS)):
        table.add_column(heading, justify="right", overflow="fold")
    for place, step in enumerate((*rows.first, *rows.last)):
        if place == ROWS_AT_EACH_END and rows.count > 2 * ROWS_AT_EACH_END:
            table.add_row("", "...")
        number = ("all" if step.step is None else str(step.step)) + "*" * (not step.complete)
        figures = {name: getattr(step, name) for name in (_TIMES | _COUNTS).values()}
        table.add_row("-" if step.device is None else str(step.device), number, *_cells(figures))
    if rows.count > 1:
        table.add_row("", "mean", *_cells(rows.means()), style="bold")
    console.print(table)
    if rows.count > 2 * ROWS_AT_EACH_END:
        console.print(f"{rows.count:,} steps; --json prints them all")
    for reason in rows.reasons:
        console.print(f"* incomplete: {reason}", markup=False)
    console.print()


def _cells(figures: dict[str, float | None]) -> list[str]:
    return [
        "-" if value is None else f"{value / 1e6:,.3f}" if name.endswith("_ns") else f"{value:,.0f}"
        for name, value in figures.items()
    ]
