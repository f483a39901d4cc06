"""The counters that the soak tests compare, from a scrape and from steps."""

import re
from collections import Counter

from stepwatch.stream.results import PHASES

_SAMPLE = re.compile(r"^stepwatch_(steps|kernels|step_phase_seconds)_total(\{.*\}) (\S+)$", re.MULTILINE)


def counted(scrape):
    """Steps, kernels and each phase's nanoseconds, summed over all series."""
    totals = Counter()
    for name, labels, value in _SAMPLE.findall(scrape):
        if phase := re.search(r'phase="(\w+)"', labels):
            totals[phase[1]] += round(float(value) * 1e9)
        else:
            totals[name] += round(float(value))
    return +totals


def totals_of(steps):
    """The same, of analysed or true steps."""
    totals = Counter(steps=len(steps), kernels=sum(step.kernels for step in steps))
    totals.update({phase: sum(getattr(step, f"{phase}_ns") for step in steps) for phase in PHASES})
    return +totals
