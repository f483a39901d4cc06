"""`stepwatch history`: finished captures into the history."""

import sqlite3
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click

from ..analysis import Analysis
from ..config import Config
from ..discovery.names import window_order
from ..history.partitions import KERNELS
from ..history.recorder import Recorder, history_folder
from ..reading.offline_spikes import SpikeFinder
from ..system.safe_text import describe, printable
from .analyze import report_capture, say, sources_under

QUEUED_AT_ONCE = 4096


class _Unwritable(Exception):
    pass


def write_history(paths: Sequence[Path], config: Config) -> bool:
    """Returns whether all went well."""
    assert config.history
    folder = history_folder(config)
    sources, all_well = sources_under(paths)
    with tempfile.TemporaryDirectory() as scratch, closing(Recorder(Path(scratch))) as recorder:
        writing = _Writing(recorder, config.changed(steps=()))
        try:
            for source in sorted(sources, key=window_order):
                analysis = Analysis(source, writing.config, keep_links=True)
                try:
                    writing.add(analysis)
                    all_well &= report_capture(analysis)
                except OSError as error:
                    all_well = False
                    say(f"error: {source.folder}: {describe(error)}")
            writing.flush()
        except (_Unwritable, sqlite3.Error) as error:
            say(f"error: the history was not written whole. Run this again to add the rest: {error}")
            return False
    added = [f"{rows} {table}" for table, rows in writing.added.items() if table != KERNELS or config.history.kernels]
    held = writing.steps - writing.added["steps"]
    if sources:
        click.echo(printable(f"added {', '.join(added)} to {folder}" + f"; it had {held} of the steps" * bool(held)))
    return all_well


class _Writing:
    def __init__(self, recorder: Recorder, config: Config) -> None:
        self.config, self.steps, self.added = config, 0, Counter[str]()
        self._recorder, self._judge = recorder, SpikeFinder()

    def add(self, analysis: Analysis) -> None:
        assert self.config.history
        reading, recorder = analysis.reading, self._recorder
        with analysis.opened():
            for finished in analysis.finished():
                if finished.step.step is None:
                    say(f"note: {reading.source.name}: it has no step marks, so only its kernels can go in a history")
                elif not finished.step.cut_short:
                    recorder.add_step(reading, reading.rank_info, finished, self._judge.judge(reading, finished))
                    self.steps += 1
                    self._make_room()
            for device in reading.engine.store.devices if self.config.history.kernels else ():
                for _ in recorder.queue_kernels(reading, reading.rank_info, device):
                    self._make_room()

    def flush(self) -> None:
        self._recorder.queue_steps()
        added, errors = self._recorder.flush(self.config)
        self.added.update(added)
        if errors:
            raise _Unwritable(errors[0])

    def _make_room(self) -> None:
        if self._recorder.unqueued_rows >= QUEUED_AT_ONCE:
            self._recorder.queue_steps()
        if self._recorder.is_due:
            self.flush()
