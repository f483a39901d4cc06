"""A few seeds of each soak test."""

import subprocess
import sys

import pytest
from soak import histories, kills, months


@pytest.mark.parametrize("seed", range(8))
def test_kills_at_random_moments_lose_and_repeat_nothing(seed):
    assert kills.one_run(seed)["kills"] > 0


@pytest.mark.parametrize("seed", range(20))
def test_a_random_file_history_agrees_with_the_model(seed):
    assert histories.one_history(seed, is_sandboxed=False).total() >= 4


def test_histories_with_full_disks_and_unreadable_files_agree_with_the_model():
    done = subprocess.run([sys.executable, histories.__file__, "30", "20"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    if histories.NO_SANDBOX in done.stdout:
        pytest.skip(histories.NO_SANDBOX)
    assert "chmod" in done.stdout
    assert "fill" in done.stdout


def test_a_short_soak_counts_every_step_and_leaks_no_file():
    assert months.main(captures=96, steps=3)[1] <= 0
