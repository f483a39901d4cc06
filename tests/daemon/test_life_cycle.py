"""A capture's way through its states, whatever its files, its folders and the disk do meanwhile."""

import errno
import json
import os
import pickle
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from stepwatch.daemon.analysis import find_captures
from stepwatch.daemon.config import Config
from stepwatch.daemon.errors import StateError
from stepwatch.daemon.live import scheduler
from stepwatch.daemon.live.lifecycle import TRANSITIONS, State
from stepwatch.daemon.live.state_lock import StateLock
from stepwatch.daemon.reading.reader import Reading
from stepwatch.daemon.reading.updates import final_update_of, updates_of
from stepwatch.stream.engine import Engine
from stepwatch.stream.results import Finished
from stepwatch.stream.simulator import Job
from support.commands import Results
from support.engine import files_of, simulated
from support.exports import KERNELS, trace_events
from support.files import append, write_files, write_job
from support.in_process import FakeClock, InProcessDaemon
from support.jobs import write_rank
from support.live_jobs import NAME, ONE_RANK, another, assert_phases, halves
from support.recent import starting_now

LONG = replace(ONE_RANK, steps=12, kernel_ns=4_000_000, slice_bytes=4096, queue_records=100)
OP_RANGE = "FRAMEWORK/mindspore.op_range"


def test_every_state_can_be_reached_and_can_lead_to_finished():
    def reachable(state):
        found = [state]
        for each in found:
            found += set(TRANSITIONS[each].values()).difference(found)
        return set(found)

    assert all(reachable(state) == set(State) for state in State)


def test_the_messages_of_a_reading_can_be_sent_to_another_process(tmp_path):
    _, truth = write_rank(ONE_RANK, tmp_path)
    with closing(Reading(*find_captures(tmp_path), Config(), keep_links=True)) as reading:
        sent = [
            *updates_of(reading, reading.read_once()),
            *updates_of(reading, reading.finish()),
            final_update_of(reading),
        ]
    received = [pickle.loads(pickle.dumps(update)) for update in sent if update]
    steps = [found.step for update in received for found in update.results if isinstance(found, Finished)]
    assert [step.compute_ns for step in steps] == [step.compute_ns for step in truth]
    assert received[-1] == sent[-1]
    assert received[-1].has_ended


def test_a_silent_capture_closes_after_quiet_seconds_and_growth_reopens_it(tmp_path):
    first, rest, truth = halves(LONG)
    with InProcessDaemon(tmp_path, quiet_seconds=300) as daemon:
        capture = write_files(daemon.root / "job" / NAME, first)
        assert daemon.run_until(lambda: "incomplete" in daemon.states, within=310) >= 300
        daemon.run_for(600)
        write_files(capture, rest)
        (results,) = daemon.wait_until_closed(1, within=2)
        assert results.manifest["complete"]
        assert_phases(daemon, truth)


def test_a_large_capture_delays_no_short_window_while_it_is_read_or_written(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "LARGE_BYTES", 1 << 20)
    write_job(tmp_path / "large", replace(ONE_RANK, steps=60, layers=4, slice_bytes=8192))
    # A turn then has time for only a few batches.
    with InProcessDaemon(tmp_path, FakeClock(tick=0.004)) as daemon:
        (tmp_path / "large").rename(daemon.root / "large")
        for number, state in enumerate(("open", "finalizing"), 1):
            daemon.run_until(lambda state=state: states_in(daemon, "large") == [state], within=600)
            write_job(daemon.root / state, another(number))
            daemon.run_until(lambda state=state: states_in(daemon, state) == ["open"], within=600)
            assert states_in(daemon, "large") == [state]
        assert len(daemon.wait_until_closed(3, within=600)) == 3


def states_in(daemon, run):
    return [capture.state for capture in daemon.service.captures() if capture.named.run == run]


def test_a_bug_in_one_capture_fails_that_alone_until_it_changes(tmp_path, monkeypatch):
    feed = Engine.feed
    monkeypatch.setattr(Engine, "feed", lambda self, name, data: feed(self, name, None if data == b"bad" else data))
    with InProcessDaemon(tmp_path) as daemon:
        append(bad := daemon.root / "bad" / NAME / OP_RANGE, b"bad")
        write_job(daemon.root / "good", another(1))
        daemon.run_for(300)
        assert (daemon.states, daemon.total("failures_total")) == ({"failed": 1, "finished": 1}, 1)
        bad.unlink()
        write_files(bad.parents[1], files_of(simulated(ONE_RANK)[0]))
        daemon.wait_until_closed(2, within=3)


CALLS = "lstat", "stat", "scandir", "listdir", "open", "readlink"


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("when", ["start", "open", "closed", "resting"])
def test_a_run_folder_that_fails_for_a_while_harms_nothing(when, code, tmp_path, monkeypatch):
    """The errors are injected, because no file system here can be made to give the last two."""
    first, rest, truth = halves(starting_now(LONG))
    daemon = InProcessDaemon(tmp_path)
    capture = write_files(daemon.root / "job" / NAME, first)
    if when != "open":
        write_files(capture, rest)
    if when != "start":
        daemon.start()
        daemon.run_for(100 if when == "resting" else 3)

    def failing(real):
        def call(path=".", *arguments, **options):
            if str(path).startswith(str(capture.parent)):
                raise OSError(code, os.strerror(code), str(path))
            return real(path, *arguments, **options)

        return call

    with closing(daemon), monkeypatch.context() as patch:
        for name in CALLS:
            patch.setattr(os, name, failing(getattr(os, name)))
        if when == "start":
            daemon.start()
        daemon.run_for(100)
        daemon.reload(rescan_seconds=1)
        write_job(daemon.root / "other", another(1))
        daemon.run_until(lambda: daemon.total("steps_total", run="other") == 4, within=2)
        patch.undo()
        if when == "open":
            write_files(capture, rest)
        daemon.run_for(70)
        assert daemon.states == {"finished": 2}
        assert_phases(daemon, truth, run="job")
        assert not daemon.total("last_damage_timestamp_seconds")
    assert [each.manifest["complete"] for each in Results.under(daemon.output)] == [True, True]


def test_closed_captures_are_looked_at_seldom(tmp_path, monkeypatch):
    with InProcessDaemon(tmp_path, quiet_seconds=1, rescan_seconds=3600, quota_mb=0.001) as daemon:
        write_job(daemon.root / "held", ONE_RANK)
        append(daemon.root / "killed" / NAME / OP_RANGE, b"")
        daemon.run_for(120)
        assert daemon.states == {"held": 1, "incomplete": 1}
        listed, scandir = [], os.scandir
        monkeypatch.setattr(os, "scandir", lambda path: (listed.append(str(path)), scandir(path))[1])
        daemon.run_for(600)
        assert 0 < sum(path.rstrip("/").endswith("_ascend_ms") for path in listed) <= 600 / 15 + 600 / 60 + 2


@pytest.mark.parametrize("restarts", [False, True])
def test_held_files_say_what_was_deleted_while_they_waited(restarts, tmp_path, caplog):
    with InProcessDaemon(tmp_path, min_free_mb=1e9) as daemon:
        kept, stripped, deleted = (write_rank(another(number), daemon.root / "job")[0] for number in range(3))
        daemon.wait_until_closed(3, "held")
        if restarts:
            daemon.restart()
            daemon.run_for(5)
            assert (daemon.states, daemon.total("read_bytes_total")) == ({"held": 3}, 0)
        shutil.rmtree(stripped / "FRAMEWORK")
        shutil.rmtree(deleted)
        daemon.run_for(10)
        daemon.reload(min_free_mb=0)
        manifests = {each.folder.name: each.manifest for each in daemon.wait_until_closed(2, within=10)}
        assert daemon.total("steps_total") == 12
    assert (manifests[kept.name]["complete"], manifests[stripped.name]["complete"]) == (True, False)
    assert "only 0 of its" in manifests[stripped.name]["notes"][-1]
    assert any(deleted.name in line and "never written" in line for line in caplog.messages)


def test_a_deleted_state_folder_is_written_again_though_nothing_has_changed(tmp_path):
    with InProcessDaemon(tmp_path) as daemon:
        write_job(daemon.root / "job", ONE_RANK)
        daemon.wait_until_closed(1)
        daemon.run_for(5)
        shutil.rmtree(daemon.state)
        daemon.run_for(5)
        daemon.kill()
        daemon.start()
        daemon.run_for(5)
        assert (daemon.total("steps_total"), daemon.total("read_bytes_total")) == (4, 0)


def test_the_lock_of_a_deleted_state_folder_is_taken_again(tmp_path):
    with closing(StateLock(tmp_path / "state")) as lock:
        shutil.rmtree(tmp_path / "state")
        lock.keep()
        with pytest.raises(StateError, match=f"pid {os.getpid()}"):
            StateLock(tmp_path / "state")


def assert_arrived_whole(daemon, steps):
    (results,) = daemon.wait_until_closed(1, within=5)
    assert results.manifest["complete"]
    assert daemon.total("steps_total") == steps
    assert daemon.total("decode_errors_total") == daemon.total("last_damage_timestamp_seconds") == 0


@pytest.mark.parametrize("late", ["op_range", "task_track.slice_0", "stars_soc.data.0.slice_1"])
def test_a_file_whose_end_is_hidden_for_a_minute_is_awaited(late, tmp_path):
    writes, truth = simulated(starting_now(LONG))
    files = files_of(writes)
    name = next(name for name in files if name.endswith(late))
    with InProcessDaemon(tmp_path) as daemon:
        capture = write_files(daemon.root / "job" / NAME, files | {name: files[name][:1001]})
        daemon.run_for(60)
        assert daemon.states == {"open": 1}
        append(capture / name, files[name][1001:])
        assert_arrived_whole(daemon, 12)
        assert_phases(daemon, truth)


def test_a_capture_is_open_for_as_long_as_rsync_writes_into_it(tmp_path):
    files = files_of(simulated(starting_now(ONE_RANK))[0])
    data = files.pop(OP_RANGE)
    with InProcessDaemon(tmp_path) as daemon:
        capture = write_files(daemon.root / "job" / NAME, files)
        for start in range(0, len(data), len(data) // 4):
            append(temporary := capture / "FRAMEWORK/.mindspore.op_range.Ab3xYz", data[start : start + len(data) // 4])
            daemon.run_for(50)
        assert daemon.states == {"open": 1}
        temporary.rename(capture / OP_RANGE)
        assert_arrived_whole(daemon, 4)


@pytest.mark.parametrize(
    ("name", "content", "steps"),
    [("trace_view.json", json.dumps(trace_events(3)), 3), ("kernel_details.csv", KERNELS, 1)],
)
def test_an_export_whose_copy_stalls_is_awaited(name, content, steps, tmp_path):
    with InProcessDaemon(tmp_path) as daemon:
        append(path := daemon.root / "job/capture" / name, content[:-30].encode())
        daemon.run_for(60)
        append(path, content[-30:].encode())
        assert_arrived_whole(daemon, steps)


def test_a_ring_is_no_bubble_in_an_open_window_after_the_first(tmp_path):
    job = Job(framework="torch", stages=1, context_parallel=True, windows=2, steps=12, slice_bytes=4096)
    second = {name: data for name, data in files_of(simulated(job, window=1)[0]).items() if "profiler_" not in name}
    name = NAME.replace("_ms", "_pt")
    with InProcessDaemon(tmp_path) as daemon:
        write_files(daemon.root / "job" / name, files_of(simulated(job, window=0)[0]))
        write_files(daemon.root / "job" / name.replace("0000_", "0001_"), second)
        daemon.wait_until_closed(2)
        assert (daemon.total("steps_total"), daemon.total("step_phase_seconds_total", phase="bubble")) == (24, 0)


def test_a_skipped_link_and_a_window_without_data_are_logged_once(tmp_path, caplog):
    write_job(tmp_path / "elsewhere", ONE_RANK)
    with InProcessDaemon(tmp_path, quiet_seconds=30) as daemon:
        (daemon.root / "my-run").symlink_to(tmp_path / "elsewhere")
        (daemon.root / "job" / NAME).mkdir(parents=True)
        daemon.run_for(20)
        assert ["my-run" in line for line in caplog.messages] == [True]
        daemon.run_for(40)
        assert [NAME in line for line in caplog.messages] == [False, True]
