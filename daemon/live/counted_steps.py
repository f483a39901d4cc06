"""What a capture has added to the metrics. It outlives a reading, so that reading again counts nothing twice."""

import msgspec

from ...exporters.series.series import Arrival, Series
from ...stream.results import Finished, Tally

_HOST = -1  # in place of a device's number


class _Device(msgspec.Struct):
    last_step: int = -1
    last_with_phases: int = -1
    in_steps: dict[str, int] = {}
    counted: dict[str, int] = {}


class Ledger(msgspec.Struct, dict=True):
    """It is part of the stored state."""

    heads: dict[str, int] = {}  # of the files that tell this capture from another at its path
    extent: tuple[int, int] | None = None  # the times in an export, whose first bytes do not
    logged: set[str] = set()
    decode_errors: dict[str, int] = {}
    skipped_bytes: dict[str, int] = {}
    devices: dict[int, _Device] = {}

    def __post_init__(self) -> None:
        self.begin_reading()

    def begin_reading(self) -> None:
        self._counted_before = {device: (own.last_step, own.last_with_phases) for device, own in self.devices.items()}

    def count_step(self, series: Series, finished: Finished, arrival: Arrival) -> bool:
        """Returns whether the step or its phases were new."""
        step, before = finished.step, self._counted_before
        # An unnumbered span comes through the tally, and a step that was cut short may yet be finished.
        if step.step is None or step.cut_short:
            return False
        device = _HOST if step.device is None else step.device
        own = self.devices.setdefault(device, _Device())
        # A step may have been counted for the host alone, or without phases, before its device's files came.
        counted, with_phases = before.get(device, (-1, -1))
        others = before.values() if step.device is None else [before.get(_HOST, (-1, -1))]
        if is_new := step.step > max([counted, *(last for last, _ in others)]):
            own.last_step = max(own.last_step, step.step)
            series.count(finished, arrival)
        if has_new_phases := step.step > with_phases and bool(step.phases()):
            own.last_with_phases = max(own.last_with_phases, step.step)
            own.in_steps = {phase: own.in_steps.get(phase, 0) + ns for phase, ns in step.phases().items()}
            self._raise_to(series, own, own.in_steps)
        return is_new or has_new_phases

    def count_tally(self, series: Series, tally: Tally) -> None:
        self._raise_to(series, self.devices.setdefault(tally.device, _Device()), tally.phases)

    @staticmethod
    def _raise_to(series: Series, own: _Device, phases: dict[str, int]) -> None:
        """Steps and the tally measure the same time, so a counter follows whichever is ahead."""
        for phase, ns in phases.items():
            if ns > (counted := own.counted.get(phase, 0)):
                series.phase_ns[phase] += ns - counted
                own.counted[phase] = ns
