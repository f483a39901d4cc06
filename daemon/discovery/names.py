"""What a capture's path says about its run, worker and process."""

import os
import re
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ...stream.formats.common.unzip import plain_name
from ..system.safe_text import text_of
from .paths import OUTPUT, RANK_FOLDER, listing_time
from .sources import Source

_CAPTURE = re.compile(
    r"(?P<worker>.+?)(?:(?:_|--)(?P<pid>[0-9]{1,9}))?_(?P<stamp>[0-9]{14,20})_ascend_(?:ms|pt)", re.DOTALL
)
_KINETO = re.compile(r"(?P<worker>.+?)(?:_(?P<pid>[0-9]{1,9}))?\.(?P<stamp>[0-9]{10,20})\.pt\.trace\.json", re.DOTALL)
_NOT_A_RUN = re.compile(rf"{RANK_FOLDER.pattern}|profiler|{OUTPUT}", re.IGNORECASE)


class CaptureName(NamedTuple):
    run: str
    worker: str | None
    pid: int | None
    framework: str | None


def named(source: Source, run: str | None) -> CaptureName:
    folder = source.folder / (source.file or "")
    run = run or next((each.name for each in folder.parents if not _NOT_A_RUN.fullmatch(each.name)), "") or "default"
    match = (_KINETO if source.file else _CAPTURE).fullmatch(plain_name(folder.name))
    framework = {"_ascend_ms": "mindspore", "_ascend_pt": "torch_npu"}.get(folder.name[-10:])
    pid = int(match["pid"]) if match and match["pid"] else None
    return CaptureName(text_of(run), match and text_of(match["worker"]), pid, framework)


def window_order(source: Source) -> tuple[str, Path]:
    """Sorts by the time in the capture's name, since folders such as rank0_start10 sort before rank0_start9."""
    match = _KINETO.fullmatch(plain_name(source.file)) if source.file else _CAPTURE.fullmatch(source.folder.name)
    return match["stamp"] if match else "", source.key


def later_windows(sources: Iterable[Source]) -> set[Source]:
    """Those whose process has an earlier window among the sources."""
    processes: set[tuple[str, str]] = set()
    later = set()
    for source in sorted(sources, key=window_order):
        if (match := _CAPTURE.fullmatch(source.folder.name)) and match["pid"]:
            if (process := (match["worker"], match["pid"])) in processes:
                later.add(source)
            processes.add(process)
    return later


def has_successor(folder: Path) -> bool:
    """Whether the same process has begun a later window."""
    return last_successor(folder) is not None


def last_successor(folder: Path) -> Path | None:
    """The last window that the same process has begun after this one, in the same folder."""
    own = _CAPTURE.fullmatch(folder.name)
    if not (own and own["pid"]):
        return None
    try:
        windows = _latest_windows(folder.parent, listing_time(folder.parent) or time.monotonic())
    except OSError:
        return None
    last = windows.get((own["worker"], own["pid"]))
    return folder.with_name(last[0]) if last and last["stamp"] > own["stamp"] else None


def predecessor(folder: Path) -> Path | None:
    """The window that the same process began before this one, if it is in the same folder."""
    own = _CAPTURE.fullmatch(folder.name)
    if not (own and own["pid"]):
        return None
    prefix = folder.name[: own.start("stamp")]
    try:
        earlier = [name for name in os.listdir(folder.parent) if name.startswith(prefix) and name < folder.name]
    except OSError:
        return None
    latest = next(filter(_CAPTURE.fullmatch, sorted(earlier, reverse=True)), None)
    return folder.with_name(latest) if latest else None


@lru_cache(16)
def _latest_windows(parent: Path, as_of: float) -> dict[tuple[str, str], re.Match[str]]:
    """The name of each process's last window. `as_of` only keeps the cache fresh."""
    matches = sorted(filter(None, map(_CAPTURE.fullmatch, os.listdir(parent))), key=lambda match: match["stamp"])
    return {(match["worker"], match["pid"]): match for match in matches}
