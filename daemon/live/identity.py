"""Knows a capture again after a restart or a move within its run, so that it is not counted twice.

If it is another capture after all, its first bytes will show that, and its ledger starts afresh.
"""

import os
from pathlib import Path

from ..discovery.names import are_other_windows, named
from ..discovery.sources import Source
from ..reading.tail import Tail
from .lifecycle import Capture, stored_name
from .series_registry import Registry
from .state_db import SavedCapture

MOVES_REMEMBERED = 256  # the latest captures


def stored(source: Source, registry: Registry) -> tuple[Path, SavedCapture | None]:
    """Where and what was counted of it: at its path, or with the same content at one that is gone."""
    with registry.lock:
        registry.save()
        if (saved := registry.state.capture(source.key)) and saved.name:
            return source.key, saved
        # Before its PROF folder appeared, a capture went by its own.
        earlier = registry.state.capture(source.folder) if source.prof and not source.shared else None
    if earlier and not earlier.closed:
        return source.folder, earlier
    fingerprint = Tail(source).fingerprint(look=True)
    name = stored_name(source, named(source, registry.config.run_of(source.folder)).run, fingerprint)
    with registry.lock:
        namesakes = {key: registry.state.capture(key) for key in registry.state.namesakes(name)}
    for key, saved in namesakes.items():
        has_moved = not (os.path.lexists(key) or are_other_windows(key, source.key))
        if saved and has_moved and (fingerprint or saved.ledger.extent):
            return key, SavedCapture(saved.ledger, saved.name)
    return source.key, None


class Inodes:
    """For what has no fingerprint, such as a trace that is renamed."""

    def __init__(self) -> None:
        self._captures: dict[tuple[int, int, str, str], Capture] = {}

    def earlier(self, capture: Capture) -> Capture | None:
        """Remembers this capture, and gives the one that it was before a move."""
        source = capture.source
        try:
            status = (source.folder / (source.file or "")).stat()
        except OSError:
            return None
        part = "" if source.file else str(source.key.relative_to(source.folder))
        place = status.st_dev, status.st_ino, capture.named.run, part
        earlier, self._captures[place] = self._captures.pop(place, None), capture
        if len(self._captures) > MOVES_REMEMBERED:
            del self._captures[next(iter(self._captures))]
        # A new folder can get a deleted one's inode, but not its files' times.
        return earlier if earlier and 0 < capture.oldest_ns <= earlier.modified_ns else None

    def forget_the_old(self) -> None:
        self._captures = {place: each for place, each in self._captures.items() if each.is_recent}
