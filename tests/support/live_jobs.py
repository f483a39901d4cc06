"""A small job for the tests of the daemon."""

from dataclasses import replace

import pytest

from stepwatch.stream.results import PHASES
from stepwatch.stream.simulator import Job
from support.engine import files_of, simulated

ONE_RANK = Job(stages=1, replicas=1)

NAME = "node0_99999001_20260101000000000_ascend_ms"  # no process has such an id


def another(number, job=ONE_RANK):
    """The same job at a later time. With equal times it would be a copy, which counts once."""
    return replace(job, start_ns=job.start_ns + number * 10**12)


def assert_phases(daemon, steps, **labels):
    for phase in PHASES:
        expected = sum(getattr(step, f"{phase}_ns") for step in steps) / 1e9
        assert daemon.total("step_phase_seconds_total", phase=phase, **labels) == pytest.approx(expected, abs=1e-12)


def halves(job):
    writes, truth = simulated(job)
    cut = next(place for place, write in enumerate(writes) if write.at_ns > truth[len(truth) // 2].at_ns)
    return files_of(writes[:cut]), files_of(writes[cut:]), truth
