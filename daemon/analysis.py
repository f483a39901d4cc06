"""The engine run to the end of a capture's files: `stepwatch analyze`, and the Python interface."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self

from ..exporters.manifest import Manifest
from ..stream.engine import Progress
from ..stream.formats.registry import file_format_of
from ..stream.results import Finished, Step
from .config import Config, ConfigError, step_ranges
from .discovery.own_output import is_merged_trace
from .discovery.paths import is_mac_metadata
from .discovery.skipped import OnSkip, Skipped
from .discovery.sources import Source, walk
from .errors import CaptureError
from .reading.finalize import finalize
from .reading.reader import Reading
from .reading.tail import Rewritten, survey
from .system.disk import require_space
from .system.safe_text import printable

OnProgress = Callable[[str, int, int | None], None]  # what is being done, how much of it, and out of how much


def _raise_or_warn(skipped: Skipped) -> None:
    if skipped.error:
        raise skipped.error
    warnings.warn(printable(skipped), stacklevel=2)


def find_captures(path: str | os.PathLike[str], on_skip: OnSkip = _raise_or_warn) -> list[Source]:
    root = Path(os.path.realpath(path, strict=True))
    if is_mac_metadata(root):
        return []
    if root.is_file():
        if is_merged_trace(root):
            raise ConfigError(f"{path} is a merged trace, which is only for viewing: name what it was merged from")
        return [Source(root.parent, file=root.name)] if file_format_of(root.name, alone=True) else []
    return list(filter(None, walk(root, on_skip)))


class Analysis:
    """Iterate over it for the steps. After that, `manifest` says what was damaged and `folder` where the files are."""

    def __init__(
        self,
        source: Source,
        config: Config | None = None,
        output: str | os.PathLike[str] | None = None,
        on_progress: OnProgress = lambda *_: None,
        keep_links: bool = False,
        jobs: int | None = 1,
    ) -> None:
        self.reading = Reading(source, config or Config(), keep_links=keep_links, jobs=jobs)
        self.manifest: Manifest | None = None
        self.folder: Path | None = None
        self._steps = step_ranges(self.reading.config.steps)
        self._found_chosen = False
        self._held = False
        self._output, self._on_progress = output, on_progress

    def __iter__(self) -> Iterator[Step]:
        return (step for step, _, _ in self.finished() if self._is_chosen(step.step))

    def _is_chosen(self, number: int | None) -> bool:
        return not self._steps or (number is not None and any(first <= number <= last for first, last in self._steps))

    @contextmanager
    def opened(self) -> Iterator[Self]:
        """Inside, `reading` with its engine, store and spool stays open after the last step. It is closed on exit."""
        was_held, self._held = self._held, True
        try:
            yield self
        finally:
            if not was_held:
                self.reading.close()

    def finished(self) -> Iterator[Finished]:
        """The steps, with their links if those are kept."""
        reading = self.reading
        with self.opened():
            total = survey(reading.source).bytes
            try:
                yield from self._steps_in(reading.read_once(), "reading", lambda: (reading.bytes_read, total))
            except Rewritten as error:
                raise CaptureError("it was rewritten while being read", str(error)) from None
            yield from self._steps_in(reading.finish(), "finding steps", lambda: reading.engine.progress)
            self.manifest = reading.manifest()
            if self._steps and not self._found_chosen:
                self.manifest.notes.append("it has none of the steps that were asked for")
            if self._output is not None and self.manifest.has_content:
                self.folder = self._write(self.manifest, Path(self._output).resolve())

    def _steps_in(self, progress: Progress, doing: str, amounts: Callable[[], tuple[int, int]]) -> Iterator[Finished]:
        for found in progress:
            if isinstance(found, Finished):
                self._found_chosen |= self._is_chosen(found.step.step)
                yield found
            else:
                self._on_progress(doing, *amounts())

    def _write(self, manifest: Manifest, output: Path) -> Path:
        floor = self.reading.config.command_min_free_mb
        with closing(finalize(self.reading, manifest, output, lambda _: require_space(output, floor))) as writing:
            while True:
                try:
                    next(writing)
                except StopIteration as done:
                    return Path(done.value)
                self._on_progress("writing", 0, None)
