"""The Scope Layer: the network's cells, as the paths in MindSpore's op names spell them."""

import numpy as np

from ...stream.columns.joins import map_distinct
from ...stream.columns.rows import NO_TIME, Array
from ...stream.columns.strings import Strings
from .events import Process

ROOTS = "Default", "Gradients", "recompute_Default"
MAX_DEPTH = 64


def _cells(name: str) -> list[str]:
    path = name.rpartition("::")[2]
    return path.split("/")[:-1][:MAX_DEPTH] if path.startswith(ROOTS) else []


class Scopes:
    """Takes one source's kernels by start. At each depth, neighbours in the same cell make one slice."""

    def __init__(self, process: Process, strings: Strings, source: str, first_thread: int) -> None:
        self._process, self._strings, self._source, self._first_thread = process, strings, source, first_thread
        self._reached = NO_TIME
        self._open: dict[int, tuple[str, int, int]] = {}  # by depth: a path, its start and its end so far

    def add(self, start: Array, end: Array, names: Array, op_names: Array) -> None:
        paths: list[list[str]] = []

        def place(name: int, op_name: int) -> int:
            cells = max(_cells(self._strings[name]), _cells(self._strings[op_name]), key=len)
            paths.append(cells)
            return len(paths) - 1 if cells else -1

        path = map_distinct(place, np.intp, names, op_names)
        start, end, path = start[path >= 0], end[path >= 0], path[path >= 0]
        if not len(path):
            return
        # Of kernels that run side by side, only the first is shown: a depth is a single row.
        reached = np.maximum.accumulate(np.append(self._reached, end))
        self._reached, alone = int(reached[-1]), start >= reached[:-1]
        for depth in range(max(*map(len, paths), max(self._open, default=0) + 1)) if alone.any() else ():
            prefixes = np.array(["/".join(cells[: depth + 1]) if len(cells) > depth else "" for cells in paths], object)
            self._merge(depth, prefixes[path[alone]], start[alone], end[alone])

    def finish(self) -> None:
        for depth in sorted(self._open):
            self._merge(depth, np.array([""], object), np.array([self._reached]), np.array([self._reached]))

    def _merge(self, depth: int, prefixes: Array, start: Array, end: Array) -> None:
        carried = self._open.get(depth, ("", 0, 0))
        prefixes, start, end = np.append(carried[0], prefixes), np.append(carried[1], start), np.append(carried[2], end)
        firsts = np.flatnonzero(np.append(True, prefixes[1:] != prefixes[:-1]))
        self._open[depth] = prefixes[-1], int(start[firsts[-1]]), int(end[-1])
        shown = prefixes[firsts[:-1]] != ""
        first, last = firsts[:-1][shown], firsts[1:][shown] - 1
        names = np.array([prefix.rpartition("/")[2] for prefix in prefixes[first]], object)
        threads = np.full(len(first), self._first_thread + depth)
        self._process.slices(f"{self._source} level {depth:02}", threads, start[first], end[last], names)
