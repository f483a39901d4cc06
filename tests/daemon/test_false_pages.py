"""What users do with a job's folders, through the whole loop. None of it may look like a hang or a crash."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from itertools import groupby, islice

import pytest

from stepwatch.stream.simulator import Write, simulate
from support.commands import Daemon, until
from support.engine import files_of, simulated
from support.files import append, write_files
from support.in_process import InProcessDaemon
from support.live_jobs import ONE_RANK, halves
from support.recent import starting_now

LONG = replace(ONE_RANK, steps=12, kernel_ns=4_000_000, slice_bytes=4096, queue_records=100)
# A process that computes for a moment whenever it gets a line, and then answers.
WORKS = """
import sys, time
for _ in sys.stdin:
    end = time.process_time() + 0.3
    while time.process_time() < end:
        pass
    print()
"""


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


def write_windows(daemon, trainer, numbers, run="run", planned=0):
    """Whole windows of a schedule of `planned`, 5 seconds apart. Step numbers go on from one to the next."""
    for number in numbers:
        job = replace(ONE_RANK, windows=planned, start_ns=int(daemon.clock.time() * 1e9))
        writes = (each for each in simulate(job) if isinstance(each, Write))
        windows = groupby(writes, lambda write: write.path.partition("/")[0])
        folder = daemon.root / run / f"node0_{trainer.pid}_2026010100000{number:04}_ascend_ms"
        for write in next(islice(windows, number - 1, None))[1]:
            append(folder / write.path.partition("/")[2], write.data)
        daemon.run_for(5)


@pytest.mark.parametrize("restarts", [False, True])
def test_stop_deletes_the_folder_of_a_window_that_had_long_been_empty(daemon, trainer, restarts):
    folder = daemon.root / "run" / name_of(trainer)
    (folder / "FRAMEWORK").mkdir(parents=True)
    daemon.run_for(60)
    if restarts:
        daemon.restart()
    shutil.rmtree(folder)
    end(trainer, daemon)
    assert states(daemon) == {("run", "finished")}


def test_a_run_is_renamed_and_ends_while_the_daemon_is_down(daemon, trainer):
    first, rest, _ = halves(starting_now(LONG))
    write_files(daemon.root / "run" / name_of(trainer), first)
    daemon.run_for(5)
    daemon.stop()
    write_files(daemon.root / "run" / name_of(trainer), rest)
    (daemon.root / "run").rename(daemon.root / "renamed")
    daemon.start()
    end(trainer, daemon)
    assert (states(daemon), daemon.total("steps_total")) == ({("run", "finished"), ("renamed", "finished")}, 12)


def test_a_late_window_of_a_watched_job_is_overdue(daemon, trainer):
    write_windows(daemon, trainer, [1, 2, 3])
    daemon.run_for(60)
    assert states(daemon) == {("run", "overdue")}


@pytest.mark.parametrize("how", ["reload", "restart"])
@pytest.mark.parametrize("key", ["watch", "workers"])
def test_a_job_that_is_no_longer_watched_is_not_overdue(daemon, trainer, tmp_path, how, key):
    write_windows(daemon, trainer, [1, 2, 3])
    getattr(daemon, how)(**{key: (str(tmp_path / "other") if key == "watch" else "other",)})
    daemon.run_for(60)
    assert states(daemon) == {("run", "unknown")}


def test_a_process_that_goes_on_in_another_run_is_overdue_only_there(daemon, trainer):
    write_windows(daemon, trainer, [1, 2, 3], "epoch1")
    write_windows(daemon, trainer, [4, 5, 6], "epoch2")
    daemon.run_for(60)
    assert {run for run, state in states(daemon) if state == "overdue"} == {"epoch2"}


@pytest.mark.parametrize(
    ("numbers", "is_busy", "state"),
    [([4, 5], True, "finished"), ([4, 5], False, "overdue"), ([3, 4], True, "overdue")],
)
def test_a_job_trains_on_after_the_last_of_five_windows_of_which_two_were_seen(daemon, numbers, is_busy, state):
    with subprocess.Popen(
        [sys.executable, "-u", "-c", WORKS], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as trainer:

        def work():
            os.write(trainer.stdin.fileno(), b"step\n")
            trainer.stdout.readline()

        work()
        write_windows(daemon, trainer, numbers, planned=5)
        for _ in range(4):
            if is_busy:
                work()
            daemon.run_for(15)
        assert states(daemon) == {("run", state)}


def test_a_copy_of_a_job_that_died_minutes_ago_is_not_hung(daemon):
    job = replace(LONG, start_ns=int((daemon.clock.time() - 300) * 1e9))
    write_files(daemon.root / "run/node0_99999001_20260101000000000_ascend_ms", halves(job)[0])
    daemon.run_for(60)
    assert states(daemon) == {("run", "unknown")}


@pytest.mark.parametrize("locked", ["window", "contents"])
def test_a_job_whose_next_window_cannot_be_read_is_not_overdue(tmp_path, trainer, locked):
    def write_window(parent, year):
        files = files_of(simulated(starting_now(ONE_RANK))[0])
        endless = {name: data.replace(b'"repeat": 1', b'"repeat": 0') for name, data in files.items()}
        return write_files(parent / name_of(trainer).replace("_2026", f"_{year}"), endless)

    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    with Daemon(tmp_path, config="quiet_seconds = 1", through=unprivileged) as daemon:
        for number in 1, 2:
            write_window(daemon.root / "run", 2020 + number)
            daemon.wait_until_closed(number)
        # The daemon is paused, so that it never sees the window before it is locked.
        daemon.process.send_signal(signal.SIGSTOP)
        folder = write_window(daemon.root / "run", 2023)
        paths = [folder] if locked == "window" else list(folder.iterdir())
        for path in paths:
            path.chmod(0)
        daemon.process.send_signal(signal.SIGCONT)
        until(lambda: daemon.total("run_state", device="0", state="unknown"))
        unlocked_at = time.time()
        for path in paths:
            path.chmod(0o700)
        daemon.wait_for("steps_total", 12)
        until(lambda: daemon.total("silence_seconds", device="0") <= time.time() - unlocked_at)


def test_a_window_whose_prof_folder_arrives_after_its_end_marker_is_a_sign_of_life(daemon, trainer):
    write_windows(daemon, trainer, [1, 2])
    files = files_of(simulated(replace(ONE_RANK, start_ns=int(daemon.clock.time() * 1e9)))[0])
    folder = daemon.root / "run" / name_of(trainer).replace("_2026", "_2027")
    for is_prof in False, True:
        write_files(folder, {name: data for name, data in files.items() if name.startswith("PROF") == is_prof})
        daemon.run_for(5 if is_prof else 100)
    assert states(daemon) == {("run", "between_windows")}
