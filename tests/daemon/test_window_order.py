"""Baselines follow time, so the windows of one process are counted in order, however they are found."""

import pytest

from stepwatch.stream.simulator import Job, Write, simulate
from support.files import append
from support.in_process import FakeClock, InProcessDaemon
from support.recent import starting_now

JOB = Job(steps=3, windows=5, gap_steps=2)


@pytest.mark.parametrize("tick", [0.0005, 0.001])  # On a still slower machine they become a backlog.
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_window_that_is_being_written_waits_for_whole_ones_before_it(tmp_path, tick, share):
    writes = [item for item in simulate(starting_now(JOB)) if isinstance(item, Write)]
    cut = int(share * len(writes))
    with InProcessDaemon(tmp_path, FakeClock(tick)) as daemon:
        for part in (writes[:cut], writes[cut:]):
            for write in part:
                append(daemon.root / "run" / write.path, write.data)
            daemon.run_for(0.05)
        daemon.wait_until_closed(JOB.ranks * JOB.windows, within=120)
        for series in daemon.service.registry.series.values():
            numbers = [each.step.step for each in series.monitor.window.steps()]
            assert numbers == sorted(numbers)
            assert len(numbers) == JOB.steps * JOB.windows
