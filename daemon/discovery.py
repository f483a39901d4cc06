"""Finds captures by what they hold. No symbolic link is followed."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..stream.engine import is_input
from ..stream.formats import framework

_FRAMEWORK_SUFFIXES = "_ascend_ms", "_ascend_pt"
_SIDE = re.compile(r"host|device_[0-9]{1,4}")

OnError = Callable[[Path, OSError], None]


class Source(NamedTuple):
    """A capture's place. A flat folder that ranks share gives one source for each of its PROF folders."""

    folder: Path
    prof: Path | None = None  # `folder` itself for a bare PROF folder
    shared: bool = False
    rank: int | None = None  # of a shared folder without PROF folders

    @property
    def key(self) -> Path:
        return self.prof or (self.folder if self.rank is None else self.folder / f"rank_{self.rank}")

    @property
    def name(self) -> str:
        return f"{self.folder.name}-{self.key.name}" if self.shared else self.folder.name


def listing(folder: Path) -> tuple[list[str], list[str]]:
    """The names of its folders and of its plain files."""
    folders, files = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            elif entry.is_file(follow_symlinks=False):
                files.append(entry.name)
    return sorted(folders), files


def sides(folders: list[str]) -> list[str]:
    return list(filter(_SIDE.fullmatch, folders))


def captures_at(folder: Path) -> list[Source]:
    try:
        return _examine(folder, *listing(folder))
    except OSError:
        return []


def enclosing_capture(path: Path) -> Path | None:
    return next((folder for folder in (path, *path.parents) if captures_at(folder)), None)


def walk(root: Path, on_error: OnError) -> Iterator[Source | None]:
    """The captures at any depth, in order of name. None follows each folder, so that a large tree can wait."""
    stack = [root]
    while stack:
        folder = stack.pop()
        try:
            folders, files = listing(folder)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            on_error(folder, error)
            continue
        if sources := _examine(folder, folders, files):
            yield from sources
            own = {source.prof for source in sources}
            folders = [] if folder in own else [n for n in folders if n != "FRAMEWORK" and folder / n not in own]
        stack.extend(folder / name for name in reversed(folders))
        yield None


def _examine(folder: Path, folders: list[str], files: list[str]) -> list[Source]:
    if _is_prof(folder, folders):
        return [Source(folder, folder)]
    own = [file for name in files if (file := framework.FILE.fullmatch(name))] if folder.name != "FRAMEWORK" else []
    has_records = "FRAMEWORK" in folders or any(file["cpu_ops"] for file in own)
    if not (has_records or own or folder.name.endswith(_FRAMEWORK_SUFFIXES)):
        return []
    profs = [folder / name for name in folders if name != "FRAMEWORK" and _is_prof(folder / name)]
    if "FRAMEWORK" in folders:
        with suppress(OSError):
            own += [
                f for name in listing(folder / "FRAMEWORK")[1] if (f := framework.FILE.fullmatch(f"FRAMEWORK/{name}"))
            ]
    ranks = {rank for file in own if not file["info"] and (rank := framework.rank_in(file)) is not None}
    if profs:
        return [Source(folder, prof, shared=len(profs) > 1 or len(ranks) > 1) for prof in profs]
    if len(ranks) > 1:
        return [Source(folder, shared=True, rank=rank) for rank in sorted(ranks)]
    # profiler_info alone makes no capture: our own final files hold a copy of it.
    return [Source(folder)] if has_records else []


def _is_prof(folder: Path, folders: list[str] | None = None) -> bool:
    with suppress(OSError):
        for side in sides(listing(folder)[0] if folders is None else folders):
            try:
                inner, files = listing(folder / side)
                if any(is_input(f"{side}/{name}") for name in files):
                    return True
                if "data" in inner and any(is_input(f"{side}/data/{n}") for n in listing(folder / side / "data")[1]):
                    return True
            except PermissionError:
                # Reading it will name the cause.
                return folder.name.startswith("PROF_")
    return False
