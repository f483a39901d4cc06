"""Whether something in a capture is recent enough to raise an alert.

The capture's own clock decides, because copying and unpacking set its files' times. File times stand in only where
the records have no date.
"""

from datetime import UTC, datetime

from ..discovery.names import window_order
from ..reading.updates import CaptureUpdate

# Alerts on spikes and damage last this long. It is also how far the clock of a shared file system's writer may be off.
RECENT_SECONDS = 15 * 60
NAME_MARGIN_SECONDS = 86_400  # The time in a name may be in any time zone.


def own_times(update: CaptureUpdate, now: float) -> tuple[float, float]:
    """When the capture began and when it last recorded, in Unix seconds. Both are 0 while that is unknown."""
    if update.started_at and update.recorded_at and update.started_at < now + RECENT_SECONDS:
        # One damaged time in the future must not make all later windows look older than this one.
        is_plausible = update.recorded_at < now + RECENT_SECONDS
        return update.started_at, update.recorded_at if is_plausible else update.started_at
    # A PROF folder gets a date with its start_info. Until then, a copy of an old one looks like a new one.
    if update.source.prof and not update.recorded_at:
        return 0, 0
    written_at = update.modified_at or update.changed_at
    return written_at, written_at


def is_old_by_name(update: CaptureUpdate, seen_at: float) -> bool:
    """Whether a capture without dated records turned up long after the time that the profiler put into its name."""
    if update.started_at:
        return False
    try:
        named_at = datetime.strptime(window_order(update.source)[0][:14], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
    except ValueError:
        return False
    return named_at.timestamp() < seen_at - NAME_MARGIN_SECONDS


def is_recent(time: float, now: float) -> bool:
    return time > now - RECENT_SECONDS


def is_recent_step(end: float, recorded_at: float, seen_at: float, now: float) -> bool:
    """A profiler may flush a step long after its end. It is still news if we have followed the live capture since."""
    return is_recent(end, now) or (is_recent(end, seen_at) and is_recent(recorded_at, now))
