"""A progress bar on long work."""

import time
from typing import TYPE_CHECKING

from ..system.process_pool import is_awaited

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

PROGRESS_AFTER_SECONDS = 0.5


class ProgressBar:
    """Shows itself only once the work has proved long."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._progress: Progress | None = None
        self._tasks: dict[str, TaskID] = {}

    def __call__(self, doing: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._began < PROGRESS_AFTER_SECONDS or not is_awaited():
            return
        if self._progress is None:
            from rich.console import Console
            from rich.progress import Progress

            self._progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        if doing not in self._tasks:
            for earlier in self._tasks.values():
                self._progress.update(earlier, visible=False)
            self._tasks[doing] = self._progress.add_task(doing, total=total or None)
            self._progress.start()
        self._progress.update(self._tasks[doing], completed=done)

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
