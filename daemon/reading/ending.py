"""How long a live reading waits for more bytes. `Reading.has_ended` is the one rule for whether a capture has ended."""

from ..discovery.sources import Source
from .reader import Reading

SETTLE_SECONDS = 0.5  # Dictionary lines can follow the end markers.
WEAK_SETTLE_SECONDS = 2.0  # Without profiler_info, nothing says that the last file has been flushed.
ARRIVAL_SECONDS = 75  # Files may still be on their way. NFS hides a file's growth for up to 60 s.


def stillness_needed(reading: Reading, may_be_arriving: bool = True) -> float:
    """For how many seconds no file may have changed before the reading is finished."""
    engine, source, quiet_seconds = reading.engine, reading.source, reading.config.quiet_seconds
    if is_gone(reading):
        return min(quiet_seconds, WEAK_SETTLE_SECONDS)  # If it was only moved, it is found in this time.
    if not reading.has_ended():
        return max(quiet_seconds, SETTLE_SECONDS)
    if may_be_arriving and reading.awaits_files():
        return arrival_seconds(reading)
    has_last_marker = engine.framework.info or source.prof == source.folder
    # Tables and databases have no end marker of their own.
    if engine.ended and has_last_marker and not engine.imports.holds_steps:
        return SETTLE_SECONDS
    return max(SETTLE_SECONDS, min(quiet_seconds, WEAK_SETTLE_SECONDS))


def arrival_seconds(reading: Reading) -> float:
    return max(SETTLE_SECONDS, min(reading.config.quiet_seconds, ARRIVAL_SECONDS))


def is_gone(reading: Reading) -> bool:
    source = reading.source
    return not source.exists() or bool(source.prof and not Source(source.prof).exists())
