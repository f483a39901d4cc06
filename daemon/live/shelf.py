"""Captures that are known by name alone, at 300 bytes each, so that tens of thousands cost little.

Only a folder that the profiler made for one window is put here. Any other may yet gain a second capture.
"""

import os
import time
from collections import Counter
from collections.abc import Iterator, KeysView
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ..discovery.paths import latest_change
from ..discovery.sources import Source
from .lifecycle import RECHECK_SECONDS, State

T = TypeVar("T")


class Shelf(Generic[T]):
    """A value for each folder. Those of one parent are kept together, so that a search can pass over them at once."""

    def __init__(self) -> None:
        self._by_parent: dict[str, dict[str, T]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def parents(self) -> KeysView[str]:
        return self._by_parent.keys()

    def under(self, parent: str) -> dict[str, T]:
        return self._by_parent.get(parent, {})

    def get(self, folder: Path) -> T | None:
        parent, name = os.path.split(folder)
        return self.under(parent).get(name)

    def put(self, folder: Path, value: T) -> None:
        parent, name = os.path.split(folder)
        self._count += name not in self.under(parent)
        self._by_parent.setdefault(parent, {})[name] = value

    def pop(self, folder: Path) -> T | None:
        parent, name = os.path.split(folder)
        if (value := self.under(parent).pop(name, None)) is not None:
            self._count -= 1
            if not self.under(parent):
                del self._by_parent[parent]
        return value

    def items(self) -> Iterator[tuple[Path, T]]:
        """The shelf may change meanwhile."""
        for parent in list(self._by_parent):
            for name in list(self.under(parent)):
                if (value := self.under(parent).get(name)) is not None:
                    yield Path(parent, name), value


class Resting(NamedTuple):
    prof: str | None  # its PROF folder, from its own
    state: State
    changed_ns: int

    @classmethod
    def of(cls, source: Source, state: State, changed_ns: int) -> "Resting":
        return cls(str(source.prof.relative_to(source.folder)) if source.prof else None, state, changed_ns)

    def source(self, folder: Path) -> Source:
        return Source(folder, None if self.prof is None else folder / self.prof)


class RestingShelf(Shelf[Resting]):
    """Those that closed long ago. It looks at each in turn: once a minute, or as fast as its share of a core allows."""

    def __init__(self) -> None:
        super().__init__()
        self.states: Counter[State] = Counter()
        self._round: Iterator[tuple[Path, Resting]] = iter(())
        self._round_due = self._due = 0.0

    def put(self, folder: Path, value: Resting) -> None:
        self.pop(folder)
        super().put(folder, value)
        self.states[value.state] += 1

    def pop(self, folder: Path) -> Resting | None:
        if value := super().pop(folder):
            self.states[value.state] -= 1
        return value

    def changed(self, seconds: float, share: float) -> list[Path]:
        """Goes on looking for at most that long."""
        if (now := time.monotonic()) < self._due:
            return []
        began, found = time.thread_time(), []
        for folder, resting in self._round:
            if latest_change(folder) != resting.changed_ns:
                found.append(folder)
            if time.monotonic() > now + seconds:
                self._due = now + (time.thread_time() - began) / share
                return found
        self._due = max(self._round_due, now + (time.thread_time() - began) / share)
        self._round, self._round_due = self.items(), self._due + RECHECK_SECONDS
        return found
