"""Exports up to 2023 count from the host's boot, and not from the Unix epoch."""

from ...store.clock import EARLIEST_NS
from ..file_format import Target, device_in


def shift(target: Target, path: str, time: int) -> int | None:
    """What to add to the times of a file that has this one. None if nothing gives them a date."""
    if time >= EARLIEST_NS:
        return 0
    if (prof := target.prof) is None:
        return None
    own = prof.device_controls.get(-1 if (device := device_in(path)) is None else device)
    controls = filter(None, (own, prof.host_control, *prof.device_controls.values()))
    clock = next(filter(None, (control.monotonic_clock() for control in controls)), None)
    return clock.anchor_ns - clock.anchor_ticks if clock else None
