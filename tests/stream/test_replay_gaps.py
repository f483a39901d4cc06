"""A graph's tasks that do not run are missed only if each replay has to run them."""

import numpy as np
import pytest

from stepwatch.stream.columns.rows import MILLISECOND, TaskFlag
from stepwatch.stream.formats.msprof.kernel_names import role_of
from stepwatch.stream.formats.msprof.launch_queue import LAUNCHED
from stepwatch.stream.formats.msprof.replay_gaps import ReplayGaps
from stepwatch.stream.formats.msprof.task_log import RUN


def kernels(tasks, models=0):
    rows = np.zeros(len(tasks), LAUNCHED)
    rows["task"], rows["model"], rows["flags"] = tasks, models, TaskFlag.KERNEL
    return rows


def gaps(graph_rows, ran):
    """The starts of the blind spots, in milliseconds, if a row runs in the first half of each millisecond."""
    runs = np.zeros(len(ran), RUN)
    runs["start"] = np.arange(len(ran)) * MILLISECOND
    runs["end"] = runs["start"] + MILLISECOND // 2
    return (ReplayGaps().find(graph_rows, np.array(ran), runs)["start"] / MILLISECOND).tolist()


def test_a_kernel_that_one_replay_lacks_is_missed():
    assert gaps(kernels([0, 1, 2]), [0, 1, 2, 0, 2, 0, 1, 2]) == [3.5]


@pytest.mark.parametrize("branch", ["STREAM_LABEL_SWITCH_BY_INDEX", "LABEL_GOTO"])
def test_a_branch_may_skip_the_end_of_a_replay(branch):
    rows = kernels([0, 1, 2, 3])
    rows["flags"][2], rows["role"][2] = 0, role_of(branch)
    assert not gaps(rows, [0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3])


@pytest.mark.parametrize("rows", [kernels([0, 1, 0, 1]), kernels([0, 1, 2, 3], [7, 7, 8, 8])], ids=["ids", "model"])
def test_a_graph_may_take_over_the_stream_of_another(rows):
    assert not gaps(rows, [0, 1, 0, 1, 2, 3, 2, 3])
    assert gaps(rows, [0, 1, 2, 3, 2, 2, 3]) == [4.5]
