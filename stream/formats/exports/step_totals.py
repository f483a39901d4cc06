"""step_trace_time.csv: the vendor's totals for each step. It has no moments, so it is the poorest source of steps."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from ...columns.rows import NO_TIME, Array
from ...results import MarkSource, Step
from ...store.clock import PLAUSIBLE_NS
from ...store.problems import Damage
from ..common.csv_text import Csv, Rows
from ..file_format import File, Target

_EXPOSED = "Communication(Not Overlapped)"
STEP_TOTALS = "step_trace_time"  # in `store.extras`: the file, which the final files pass on
MAX_STEPS = 100_000


def read_step_totals(target: Target, files: list[File]) -> Iterator[None]:
    staging = target.staging
    target.store.extras[STEP_TOTALS] = files[0]
    for rows in Csv(target, files[0], "Step", "Computing"):
        devices, numbers = rows.integers("Device_id", missing=-1), rows.integers("Step", missing=-1)
        totals = [_total(rows, name) for name in ("Computing", _EXPOSED, "Free", "Overlapped", "Bubble", "Preparing")]
        if max(len(staging.stated_steps), len(staging.preparing)) > MAX_STEPS:
            return target.report(files[0].name, 0, f"it has more than {MAX_STEPS} steps", Damage.TOO_LARGE)
        for device, number, *own in np.column_stack((devices, numbers, *totals))[rows.sound].tolist():
            if (preparing := own[-1]) > 0:
                staging.preparing[device, number] = preparing
            staging.stated_steps.append(_step(device, number, *own))
        yield


def _total(rows: Rows, name: str) -> Array:
    """In ns, or -1 if the table does not give it."""
    totals = rows.integers(name, scale=1000)
    # The vendor's sums pass through floats, and it computes Overlapped and Preparing as differences.
    may_be_negative = name in ("Overlapped", "Preparing")
    is_bad = (totals != NO_TIME) & ((totals > PLAUSIBLE_NS) | ((totals < -1000) & (not may_be_negative)))
    rows.reject(is_bad, f"its {name} is an impossible time", Damage.BAD_TIME)
    return np.where(totals == NO_TIME, -1, totals.clip(min=0))


def _step(
    device: int, number: int, compute: int, exposed: int, free: int, overlapped: int, bubble: int, preparing: int
) -> Step:
    step = Step(device=max(0, device), step=number if number >= 0 else None)
    step.marks = MarkSource.DEVICE.value if number >= 0 else None
    if min(compute, exposed, free) < 0 or not compute + exposed + free:
        step.complete, step.missing = False, "step_trace_time.csv gives no totals for this step"
        return step
    # As with a kernel table, a numbered step starts when the host began it.
    free += max(0, preparing) if number >= 0 else 0
    bubble = min(max(0, bubble), exposed)
    return replace(
        step,
        duration_ns=compute + exposed + free,
        compute_ns=compute,
        communication_ns=exposed - bubble,
        bubble_ns=bubble,
        free_ns=free,
        overlapped_ns=overlapped if overlapped >= 0 else None,
        preparing_ns=preparing if preparing >= 0 else None,
    )
