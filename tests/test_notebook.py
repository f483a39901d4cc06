"""The Python interface."""

import pytest

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.stream.simulator import Job
from support.files import write_job


def test_an_opened_analysis_keeps_its_store_until_the_exit(tmp_path):
    write_job(tmp_path, Job(stages=1, replicas=1))
    with Analysis(*find_captures(tmp_path)).opened() as analysis:
        steps = list(analysis)
        (timeline,) = analysis.reading.engine.store.devices.values()
        assert sum(map(len, timeline.tasks.blocks())) >= sum(step.kernels for step in steps) > 0
    with pytest.raises(ValueError, match="closed file"):
        timeline.tasks.read(0, 1)
