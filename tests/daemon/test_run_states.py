"""Run states are true, only recent events alert, and each job has its own series."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from stepwatch.stream.simulator import Fault
from support.counted import Counters
from support.engine import files_of, simulated
from support.files import write_files
from support.live_jobs import ONE_RANK, halves

NOBODY = 99_999_001  # No process has such a pid.
MINUTE, HOUR, DAY = 60, 3600, 86_400
STALLS = tuple(Fault(step, 0, "stall", 20_000_000) for step in (11, 17, 29))
SLOWER = tuple(Fault(step, 0, "slow", 4_000_000) for step in range(15, 41))
LONG = {"steps": 12, "kernel_ns": 4_000_000, "slice_bytes": 4096, "queue_records": 100}
ALERTING = "recent_spikes last_spike_timestamp_seconds regression_ratio silence_seconds last_damage_timestamp_seconds"


@pytest.fixture
def counters(tmp_path):
    with closing(Counters(tmp_path)) as running:
        yield running


@pytest.fixture
def start():
    """Starts a process that sleeps, or runs the given code."""
    with ExitStack() as stack:

        def started(code=None):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", code] if code else ["sleep", "600"]))
            stack.callback(process.kill)
            return process

        yield started


def kill(process):
    process.kill()
    process.wait()


def job_at(counters, age=0, **settings):
    return replace(ONE_RANK, start_ns=int((counters.clock.now - age) * 1e9), **settings)


def folder_of(counters, pid, run="run"):
    stamp = datetime.fromtimestamp(counters.clock.now, UTC).strftime("%Y%m%d%H%M%S%f")[:17]
    return counters.root / run / f"node0_{pid}_{stamp}_ascend_ms"


def window(counters, pid=NOBODY, age=0, **settings):
    """Writes and counts a whole window of an endless schedule."""
    files = files_of(simulated(job_at(counters, age, **settings))[0])
    for name in [name for name in files if name.startswith("profiler_info")]:
        assert b'"repeat": 1' in files[name]
        files[name] = files[name].replace(b'"repeat": 1', b'"repeat": 0')
    return counters.follow(write_files(folder_of(counters, pid), files)).finish()


def windows(counters, count, pid=NOBODY, **settings):
    for number in range(count):
        counters.wait(10 * MINUTE * bool(number))
        window(counters, pid, **settings)


def open_window(counters, pid=NOBODY, age=0):
    """Writes and reads half of a window. Returns its follower and the other half."""
    first, rest, _ = halves(job_at(counters, age, **LONG))
    return counters.follow(write_files(folder_of(counters, pid), first)).poll(), rest


def assert_no_alert(counters):
    assert {name: total for name in ALERTING.split() if (total := counters.total(name))} == {}


@pytest.mark.parametrize("age", [HOUR, 90 * DAY])
def test_an_archive_with_new_file_times_counts_but_raises_nothing(counters, age):
    files = files_of(simulated(job_at(counters, age, steps=40, faults=STALLS + SLOWER))[0])
    counters.follow(write_files(folder_of(counters, NOBODY), files | {"profiler_metadata.json": b"{broken"})).finish()
    counters.wait(10 * MINUTE)
    assert (counters.state, counters.total("steps_total"), counters.total("decode_errors_total")) == ("finished", 40, 1)
    assert_no_alert(counters)


@pytest.mark.parametrize("skew", [-5 * MINUTE, 0, 10 * MINUTE])
def test_a_live_jobs_spikes_and_hang_alert_though_its_clock_is_off(counters, skew):
    window(counters, age=skew, steps=40, faults=STALLS)
    assert counters.total("recent_spikes", phase="free") == 3
    counters.wait(MINUTE)
    open_window(counters, age=skew)
    counters.wait(4 * MINUTE)
    assert counters.state == "recording"
    counters.wait(2 * MINUTE)
    assert (counters.state, counters.total("silence_seconds")) == ("hung", 6 * MINUTE)


def test_a_spike_whose_records_are_flushed_much_later_still_alerts(counters):
    """Steps take a minute here, and MindSpore writes op_range only at the end."""
    job = job_at(counters, steps=40, kernel_ns=1_700_000_000, faults=(Fault(11, 0, "stall", 50 * 10**9),))
    writes, truth = simulated(job)
    early = {name: data for name, data in files_of(writes).items() if "PROF" in name and "/data/" not in name}
    early = {name: data for name, data in early.items() if "end_info" not in name}
    follower = counters.follow(write_files(folder_of(counters, NOBODY), early)).poll()
    counters.wait((truth[-1].at_ns - job.start_ns) / 1e9)
    assert truth[-1].at_ns - truth[10].at_ns > 20 * MINUTE * 1e9
    write_files(follower.folder, {name: data for name, data in files_of(writes).items() if name not in early})
    follower.finish()
    assert counters.total("recent_spikes", phase="free") == 1


def test_a_copy_of_a_dead_job_is_neither_hung_nor_the_work_of_a_newer_process(counters, start):
    namesake = start()
    open_window(counters, namesake.pid, age=HOUR)
    kill(namesake)
    counters.wait(10 * MINUTE)
    assert counters.state == "unknown"
    assert_no_alert(counters)


@pytest.mark.parametrize(("age", "state"), [(0, "hung"), (3 * DAY, "unknown")])
def test_records_without_a_date_are_as_old_as_their_folders_name(counters, age, state):
    name, stamp = "FRAMEWORK/mindspore.op_range", time.strftime("%Y%m%d%H%M%S", time.gmtime(counters.clock.now - age))
    folder = counters.root / "run" / f"node0_{NOBODY}_{stamp}000_ascend_ms"
    follower = counters.follow(write_files(folder, {name: halves(job_at(counters, **LONG))[0][name]})).poll()
    counters.wait(6 * MINUTE)
    follower.poll()
    assert counters.state == state


def test_an_archive_does_not_disturb_the_live_job_of_its_run(counters):
    open_window(counters)
    counters.wait(6 * MINUTE)
    before = counters.total("steps_total")
    window(counters, NOBODY + 1, age=DAY)
    assert (counters.state, counters.total("steps_total")) == ("hung", before + 4)


def test_an_archives_regression_is_not_held_against_the_next_job(counters):
    window(counters, age=DAY / 2, steps=40, faults=SLOWER)
    window(counters, NOBODY + 1, steps=12, faults=tuple(replace(SLOWER[0], step=step) for step in range(1, 13)))
    assert counters.total("regression_ratio") == 1


def test_a_restart_keeps_a_finished_job_finished(counters, start):
    trainer = start()
    window(counters, trainer.pid, steps=40, faults=SLOWER)
    assert counters.total("regression_ratio") > 1.25
    kill(trainer)
    counters.wait(1)
    counters.restart()
    assert counters.state == "finished"
    assert not counters.samples("regression_ratio")


def test_a_restart_keeps_a_hung_job_hung(counters):
    follower, _ = open_window(counters)
    counters.wait(6 * MINUTE)
    counters.restart()
    counters.follow(follower.folder, follower.stored_ledger, old_bytes=10**9).poll()
    assert (counters.state, counters.total("silence_seconds")) == ("hung", 6 * MINUTE)


def test_a_job_that_ended_while_the_daemon_was_down_is_never_called_killed(counters, start):
    trainer = start()
    follower, rest = open_window(counters, trainer.pid)
    write_files(follower.folder, rest)
    kill(trainer)
    counters.clock.now += HOUR
    counters.restart()
    counters.wait(1)
    assert counters.state == "unknown"
    counters.follow(follower.folder, follower.stored_ledger, old_bytes=10**9).finish()
    assert (counters.state, counters.total("steps_total")) == ("finished", 12)


@pytest.mark.parametrize("has_records", [False, True])
def test_a_crash_in_an_open_window_is_killed(counters, start, has_records):
    trainer = start()
    if has_records:
        open_window(counters, trainer.pid)
    else:
        (folder_of(counters, trainer.pid) / "FRAMEWORK").mkdir(parents=True)
        counters.follow(folder_of(counters, trainer.pid)).poll()
        counters.wait(20 * MINUTE)
        assert counters.state == "between_windows"
    kill(trainer)
    counters.wait(10)
    assert counters.state == "killed"
    counters.restart()
    counters.wait(MINUTE)
    assert counters.state == "killed"


def test_a_window_whose_folder_goes_is_not_killed(counters, start):
    trainer = start()
    follower, _ = open_window(counters, trainer.pid)
    shutil.rmtree(follower.folder)
    follower.counting.end_reading()
    kill(trainer)
    counters.wait(10)
    assert counters.state == "finished"


def test_a_late_window_is_overdue_only_while_the_process_lives(counters, start):
    trainer = start()
    windows(counters, 3, trainer.pid)
    counters.wait(29 * MINUTE)
    assert counters.state == "between_windows"
    counters.wait(2 * MINUTE)
    assert (counters.state, counters.total("process_running")) == ("overdue", 1)
    kill(trainer)
    counters.wait(1)
    assert counters.state == "finished"


def test_a_clean_last_window_of_an_unseen_process_is_the_end(counters):
    windows(counters, 3)
    counters.wait(31 * MINUTE)
    assert (counters.state, counters.total("silence_seconds")) == ("finished", 31 * MINUTE)
    assert not counters.samples("process_running")


def test_a_job_that_cannot_be_read_is_not_hung(counters):
    follower, _ = open_window(counters)
    follower.counting.could_not_read()
    follower.close()
    follower.counting.end_reading()
    counters.wait(HOUR)
    assert counters.state == "unknown"
    follower.poll()
    assert counters.state == "hung"


def test_an_export_that_is_cut_short_is_no_hang(counters):
    start_us = int(counters.clock.now * 1e6)
    events = [
        {
            "ph": "X",
            "cat": "user_annotation",
            "name": f"ProfilerStep#{n}",
            "pid": 1,
            "tid": 1,
            "ts": start_us + 10 * n,
            "dur": 10,
        }
        for n in range(9)
    ]
    write_files(counters.root / "run", {"w.pt.trace.json": json.dumps({"traceEvents": events}).encode()[:-40]})
    counters.follow(counters.root / "run").finish()
    counters.wait(10 * MINUTE)
    assert counters.state == "between_windows"


def test_a_capture_without_a_pid_or_a_date_keeps_its_series_across_a_restart(counters):
    first, rest, _ = halves(job_at(counters, **LONG))
    name, folder = "FRAMEWORK/mindspore.op_range", counters.root / "run/unnamed"
    follower = counters.follow(write_files(folder, {name: first[name]})).poll()
    counters.wait(1)
    counters.restart()
    counters.follow(write_files(folder, {name: rest[name]}), follower.stored_ledger).finish()
    assert counters.by_worker("steps_total") == {"": 12}


def test_a_copy_in_another_run_makes_no_series(counters):
    for follower in window(counters), open_window(counters, NOBODY + 1, age=-MINUTE)[0]:
        copy = shutil.copytree(follower.folder, counters.root / "copy" / follower.folder.name)
        counters.follow(copy, follower.stored_ledger).poll()
    assert {sample.labels["run"] for sample in counters.samples("steps_total")} == {"run"}


def test_two_jobs_that_take_turns_get_two_series_and_no_spike(counters):
    for _ in range(4):
        for pid, kernel_ns in (NOBODY, 200_000), (NOBODY + 1, 400_000):
            window(counters, pid, steps=8, kernel_ns=kernel_ns)
            counters.wait(MINUTE)
        counters.restart()
    # The second job's first window could not be told from a restart.
    assert counters.by_worker("steps_total") == {"node0": 40, "node0-2": 24}
    assert counters.total("spikes_total") == counters.total("regressions_total") == 0


def test_two_jobs_that_record_at_the_same_time_never_share_a_series(counters):
    for _ in range(2):
        window(counters, NOBODY, steps=8)
        window(counters, NOBODY + 1, age=-0.01, steps=6)
        counters.wait(MINUTE)
    assert counters.by_worker("steps_total") == {"node0": 16, "node0-2": 12}


def test_a_job_that_is_restarted_again_and_again_keeps_its_series_and_baseline(counters):
    for pid in range(NOBODY, NOBODY + 3):
        window(counters, pid, steps=8)
        counters.wait(MINUTE)
    window(counters, NOBODY + 3, steps=4, faults=(Fault(3, 0, "stall", 20_000_000),))
    assert counters.by_worker("steps_total") == {"node0": 28}
    assert counters.total("spikes_total", phase="free") == 1


def test_an_export_that_is_decoded_only_when_it_goes_quiet_is_no_hang(counters):
    operator = {"op_id": 0, "op_type": "Batch", "num_workers": 4, "metrics": None}
    pipeline = {"sampling_interval": 10, "op_info": [operator]}
    folder = write_files(counters.root / "run/JOB1", {"pipeline_profiling_0.json": json.dumps(pipeline).encode()})
    counters.follow(folder).poll().finish()
    counters.wait(10 * MINUTE)
    assert counters.state == "between_windows"
