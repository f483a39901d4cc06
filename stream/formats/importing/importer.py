"""Runs the readers of the file formats that were chosen for a capture."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import IO, NamedTuple

from ...store.problems import Damage, TooLarge
from ...store.store import Store
from ..common.unzip import PIECE_BYTES, Unzipper, is_zipped
from ..file_format import TIMELINE, Content, Database, File, FileFormat, ReadDatabase, Reader, Spread, Target
from ..msprof.reader import ProfReader
from ..registry import InputFiles
from ..staged_rows import MAX_AT_ONE_TIME, Source
from ..staging import Staging


class Access(NamedTuple):
    """Opens a capture's files, read-only, for the formats that are read only once they are complete."""

    open: Callable[[str], IO[bytes]]
    connect: Callable[[str], sqlite3.Connection]
    exists: Callable[[str], bool]
    alone: bool = False  # the capture is a single file
    spread: Spread | None = None


class Imports:
    def __init__(self, store: Store, access: Access | None) -> None:
        self.staging = Staging(store.spool)
        self.chosen: dict[FileFormat, Content] = {}
        self._store, self._access = store, access
        self._inputs = InputFiles(bool(access and access.alone))
        self._raw_names: set[str] = set()
        self._format_of: dict[str, FileFormat] = {}  # of the chosen exports
        self._readers: dict[FileFormat, Reader] = {}
        self._unzippers: dict[str, Unzipper] = {}
        self._begun: set[str] = set()
        self._provided: dict[FileFormat, Content] = {}

    @property
    def holds_steps(self) -> bool:
        """Whether steps depend on rows that can be put in order only when their files have ended."""
        return any(contents & (TIMELINE | Content.STEP_TOTALS) for contents in self.chosen.values())

    @property
    def is_whole(self) -> bool:
        """Whether every chosen file that has an end mark has reached it."""
        return all(
            file_format in self._readers and self._readers[file_format].is_whole(name)
            for name, file_format in self._format_of.items()
            if file_format.reader
        )

    @property
    def has_unread_exports(self) -> bool:
        return any(not file_format.is_raw and file_format not in self._provided for file_format in self.chosen)

    def offer(self, names: Iterable[str]) -> None:
        """Takes the names of the capture's files, of every kind, as they appear."""
        for name in names:
            if (file_format := self._inputs.add(name)) and file_format.is_raw:
                self._raw_names.add(name)
        self._choose()

    def wants(self, name: str) -> bool:
        return name in self._format_of or name in self._raw_names

    def feed(self, name: str, data: bytes) -> Iterator[None]:
        file_format = self._format_of[name]
        if file_format.reader is None or file_format in self._provided:
            return
        reader = self._reader(file_format)
        if name not in self._begun:
            self._begun.add(name)
            if is_zipped(name):
                self._unzippers[name] = Unzipper(name, self._target(file_format, None))
            elif self._access and self._access.spread:
                reader.look_ahead(name, self._access.spread)
        for piece in self._unzippers[name].pieces(data) if is_zipped(name) else (data,):
            reader.add(name, piece)
            yield

    def finish(self, prof: ProfReader | None, raw: bool) -> Iterator[None]:
        """Reads the chosen formats, raw or not. It stops after one that lacks some content: another may be needed."""
        for file_format, contents in list(self.chosen.items()):
            if file_format.is_raw == raw and file_format not in self._provided:
                target = self._target(file_format, prof)._replace(contents=self._unless_cut(file_format, contents))
                names = self._inputs.names(file_format)
                try:
                    yield from self._read(file_format, names, target)
                except TooLarge as error:
                    target.report(names[0], 0, f"{error}, and the rest was not read", Damage.TOO_LARGE)
                    self.staging.cut_short(None)
                self._provided[file_format] = contents if raw else target.contents & self._found(target)
                self._choose()
                if self._provided[file_format] != contents:
                    return

    def report_dropped(self) -> None:
        """Rows do not remember their file, so this names the first that gave any."""
        if dropped := self.staging.dropped:
            file_format = max(self._provided, key=lambda file_format: bool(self._provided[file_format] & TIMELINE))
            name = self._inputs.names(file_format)[0]
            cause = f"more than {MAX_AT_ONE_TIME} events have one and the same time or id, and the others were left out"
            self._store.problems.report(name, 0, file_format.name, Damage.TOO_LARGE, cause, dropped)

    def _unless_cut(self, file_format: FileFormat, contents: Content) -> Content:
        """A timeline that was cut short leaves its tasks to a poorer format, if there is one."""
        if not file_format.reader or all(map(self._reader(file_format).is_whole, self._inputs.names(file_format))):
            return contents
        others = self._inputs.choose(self._provided | {file_format: contents & ~Content.DEVICE})
        is_replaced = any(Content.DEVICE in given for other, given in others.items() if other != file_format)
        return contents & ~Content.DEVICE if is_replaced else contents

    def _read(self, file_format: FileFormat, names: tuple[str, ...], target: Target) -> Iterator[None]:
        if file_format.reader:
            for name in filter(self._unzippers.__contains__, names):
                self._unzippers[name].finish()
            yield from self._reader(file_format).finish(target, names)
            return
        assert self._access
        # CANN deletes old slices at its storage limit, and a framework its own files after its analysis.
        if gone := [name for name in names if not self._access.exists(name)]:
            target.report(gone[0], 0, "it was deleted before the capture ended", Damage.MISSING_FILE, len(gone))
        if not (names := tuple(filter(self._access.exists, names))):
            return
        self.staging.source = Source(names[0], target.format)
        try:
            if file_format.read:
                yield from file_format.read(target, [File(name, partial(self._open, name, target)) for name in names])
            elif file_format.query:
                for name in names:
                    yield from self._query(file_format.query, name, target)
        # SQLite's messages and column names quote the file, and Python decodes those strictly.
        except (sqlite3.Error, UnicodeDecodeError, FileNotFoundError, PermissionError) as error:
            cause = getattr(error, "strerror", None) or error
            target.report(self.staging.source.file, 0, f"cannot be read: {cause}", Damage.UNREADABLE)
            if file_format.query and target.contents & TIMELINE and self._found(target) & target.contents & TIMELINE:
                self.staging.cut_short(None)

    def _query(self, query: ReadDatabase, name: str, target: Target) -> Iterator[None]:
        assert self._access
        self.staging.source = Source(name, target.format)
        with closing(self._access.connect(name)) as connection:
            try:
                yield from query(target, Database(name, connection))
            except MemoryError as error:  # how SQLite refuses a size that a damaged row claims
                raise sqlite3.DatabaseError("a row needs more memory than there is") from error

    def _open(self, name: str, target: Target) -> IO[bytes]:
        assert self._access
        self.staging.source = Source(name, target.format)
        if not is_zipped(name):
            return self._access.open(name)
        unzipper, copy = Unzipper(name, target), self._store.spool()
        with self._access.open(name) as file:
            while data := file.read(PIECE_BYTES):
                copy.writelines(unzipper.pieces(data))
        unzipper.finish()
        copy.seek(0)
        return copy

    def _found(self, target: Target) -> Content:
        devices, found = self.staging.devices.values(), ~(TIMELINE | Content.KERNELS)
        staging = self.staging
        # A framework's trace has all of msprof's, so if that has no iterations there are none.
        had_all = (
            target.format == "trace_view"
            and Content.DEVICE in target.contents
            and any(len(each.tasks) for each in devices)
        )
        has_steps = len(self._store.marks) or staging.has_marks or len(staging.spare_marks) or had_all
        for content, is_there in (
            (Content.HOST, len(staging.ops) or staging.has_marks),
            (Content.DEVICE, any(len(device.tasks) for device in devices)),
            (Content.ITERATIONS, has_steps or any(len(device.marks) or device.steps_are_stated for device in devices)),
            (Content.KERNELS, any(len(device.tasks) or len(device.descriptions) for device in devices)),
        ):
            found |= content if is_there else Content.NONE
        return found

    def _target(self, file_format: FileFormat, prof: ProfReader | None) -> Target:
        return Target(self._store, self.staging, file_format.name, self.chosen[file_format], prof)

    def _reader(self, file_format: FileFormat) -> Reader:
        if file_format not in self._readers:
            assert file_format.reader
            self._readers[file_format] = file_format.reader(self._store)
        return self._readers[file_format]

    def _choose(self) -> None:
        self.chosen = self._inputs.choose(self._provided)
        exports = (file_format for file_format in self.chosen if not file_format.is_raw)
        self._format_of = {name: file_format for file_format in exports for name in self._inputs.names(file_format)}
