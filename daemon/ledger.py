"""What a capture has added to the metrics. It outlives a reading, so that reading again counts nothing twice."""

from collections import Counter
from dataclasses import dataclass, field

from ..exporters.series import Arrival, Series
from ..stream.problems import Damage
from ..stream.results import Finished, Tally


@dataclass(slots=True)
class _Device:
    last_step: int = -1
    last_with_phases: int = -1
    in_steps: Counter[str] = field(default_factory=Counter)
    counted: Counter[str] = field(default_factory=Counter)


class Ledger:
    def __init__(self) -> None:
        self.heads: dict[str, int] = {}  # of the files that tell this capture from another at its path
        self.until: int | None = None  # the last time in an export, whose first bytes do not
        self.logged: set[tuple[str, Damage] | str] = set()
        self.decode_errors: Counter[str] = Counter()
        self._devices: dict[int | None, _Device] = {}
        self._counted_before: dict[int | None, tuple[int, int]] = {}

    def begin_reading(self) -> None:
        self._counted_before = {device: (own.last_step, own.last_with_phases) for device, own in self._devices.items()}

    def count_step(self, series: Series, finished: Finished, arrival: Arrival) -> None:
        step, before = finished.step, self._counted_before
        # An unnumbered span comes through the tally, and a step that was cut short may yet be finished.
        if step.step is None or step.cut_short:
            return
        own = self._devices.setdefault(step.device, _Device())
        # A step may have been counted for the host alone, or without phases, before its device's files came.
        counted, with_phases = before.get(step.device, (-1, -1))
        others = before.values() if step.device is None else [before.get(None, (-1, -1))]
        if step.step > max([counted, *(last for last, _ in others)]):
            own.last_step = max(own.last_step, step.step)
            series.count(finished, arrival)
        if step.step > with_phases and step.phases():
            own.last_with_phases = max(own.last_with_phases, step.step)
            own.in_steps.update(step.phases())
            self._raise_to(series, own, own.in_steps)

    def count_tally(self, series: Series, tally: Tally) -> None:
        self._raise_to(series, self._devices.setdefault(tally.device, _Device()), tally.phases)

    @staticmethod
    def _raise_to(series: Series, own: _Device, phases: dict[str, int]) -> None:
        """Steps and the tally measure the same time, so a counter follows whichever is ahead."""
        for phase, ns in phases.items():
            if ns > own.counted[phase]:
                series.phase_ns[phase] += ns - own.counted[phase]
                own.counted[phase] = ns
