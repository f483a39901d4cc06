"""What users do with a job's folders, through the whole loop. None of it may look like a hang or a crash."""

import shutil
import subprocess
from dataclasses import replace

import pytest

from support.engine import files_of, simulated
from support.files import append, write_files
from support.in_process import InProcessDaemon
from support.live_jobs import ONE_RANK, halves
from support.recent import starting_now

LONG = replace(ONE_RANK, steps=12, kernel_ns=4_000_000, slice_bytes=4096, queue_records=100)


@pytest.fixture
def daemon(tmp_path):
    with InProcessDaemon(tmp_path, quiet_seconds=20, rescan_seconds=1) as running:
        yield running


@pytest.fixture
def trainer():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


def name_of(process):
    return f"node0_{process.pid}_20260101000000000_ascend_ms"


def states(daemon):
    return {(each.labels["run"], each.labels["state"]) for each in daemon.samples("run_state") if each.value}


def end(process, daemon):
    process.kill()
    process.wait()
    daemon.run_for(40)


@pytest.mark.parametrize("place", ["backup", "run/rank_0"])
def test_a_live_jobs_window_is_copied_file_by_file(daemon, trainer, place):
    files = files_of(simulated(starting_now(ONE_RANK))[0])
    write_files(daemon.root / "run" / name_of(trainer), files)
    daemon.wait_until_closed(1)
    for name in sorted(files):
        append(daemon.root / place / name_of(trainer) / name, files[name])
        daemon.run_for(0.5)
    end(trainer, daemon)
    assert (states(daemon), daemon.total("steps_total")) == ({("run", "finished")}, 4)


def test_a_run_is_renamed_in_the_middle_of_a_window(daemon, trainer):
    first, rest, _ = halves(starting_now(LONG))
    write_files(daemon.root / "run" / name_of(trainer), first)
    daemon.run_until(lambda: daemon.total("steps_total"))
    (daemon.root / "run").rename(daemon.root / "renamed")
    daemon.run_for(5)
    write_files(daemon.root / "renamed" / name_of(trainer), rest)
    daemon.wait_until_closed(1)
    end(trainer, daemon)
    assert (states(daemon), daemon.total("steps_total")) == ({("run", "finished"), ("renamed", "finished")}, 12)


def test_a_hang_and_then_a_crash_alert_also_across_restarts(daemon, trainer):
    write_files(daemon.root / "run" / name_of(trainer), halves(starting_now(LONG))[0])
    daemon.run_for(30)
    assert states(daemon) == {("run", "hung")}
    daemon.restart()
    daemon.run_for(15)
    assert states(daemon) == {("run", "hung")}
    end(trainer, daemon)
    assert states(daemon) == {("run", "killed")}


def test_a_crash_before_the_first_flush_is_killed_and_a_folder_that_stop_deletes_is_not(daemon, trainer):
    deleted = daemon.root / "stop" / name_of(trainer).replace("2026", "2025")
    for folder in daemon.root / "crash" / name_of(trainer), deleted:
        (folder / "FRAMEWORK").mkdir(parents=True)
    daemon.run_for(3)
    shutil.rmtree(deleted)
    end(trainer, daemon)
    assert states(daemon) == {("crash", "killed"), ("stop", "finished")}
