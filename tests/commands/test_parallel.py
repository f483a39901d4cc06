"""Many captures at once, in worker processes."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stepwatch.daemon.system import process_pool
from stepwatch.daemon.system.cores import spare_cores
from stepwatch.daemon.system.process_pool import WorkerDied, map_in_order, stream_in_order
from stepwatch.stream.simulator import Job
from support.commands import STEPWATCH, Results, stepwatch, until
from support.engine import files_of, simulated
from support.files import write_files


def capture(steps):
    return files_of(simulated(Job(stages=1, replicas=1, steps=steps))[0])


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def test_results_come_in_order_and_a_death_or_an_error_is_one_items():
    def work(number):
        time.sleep(0.02 * (number % 3 == 0))
        if number in (2, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        if number == 5:
            raise PermissionError(13, "Permission denied", "five")
        return number, os.nice(0)

    with map_in_order(work, range(9), 3) as results:
        found = list(results)
    assert [found[each] for each in (0, 1, 4, 6, 7, 8)] == [(each, 19) for each in (0, 1, 4, 6, 7, 8)]
    assert all(isinstance(each, WorkerDied) and "Killed" in each.strerror for each in found[2:4])
    assert found[5].filename == "five"


def test_a_bug_in_a_worker_is_raised_with_its_traceback():
    with pytest.raises(ZeroDivisionError) as raised, map_in_order(lambda n: 1 / n, [1, 0], 2) as results:
        list(results)
    assert "1 / n" in raised.value.__notes__[0]


@pytest.mark.parametrize(("items", "jobs"), [([0], 8), ([0, 1], 1)])
def test_one_item_or_one_job_needs_no_process(items, jobs):
    with map_in_order(lambda _: os.getpid(), items, jobs) as results:
        assert set(results) == {os.getpid()}


def test_workers_wait_once_enough_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(process_pool, "BUFFER_BYTES", 2 << 20)

    def work(number):
        if number == 0:
            until((tmp_path / "1").exists)
            time.sleep(0.3)
            yield len(os.listdir(tmp_path))
        for part in range(30 * number):
            yield bytes(1 << 20)
            (tmp_path / str(part)).touch()

    with stream_in_order(work, range(2), 2) as streams:
        assert max(next(streams)) < 5
        assert sum(map(len, next(streams))) == 30 << 20


def test_the_default_follows_affinity_quota_and_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(192))
    assert spare_cores(tmp_path) == 192
    for files, cores in (
        ({"proc/meminfo": "MemTotal: 999999999 kB\nMemAvailable:   81920000 kB\n"}, 100),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/cpu.max": "max 100000\n"}, 100),
        ({"sys/fs/cgroup/a/cpu.max": "1550000 100000\n"}, 16),
        ({"sys/fs/cgroup/a/memory.max": f"{9000 << 20}\n", "sys/fs/cgroup/a/memory.stat": f"anon {1000 << 20}\n"}, 10),
        ({"proc/self/cgroup": "4:memory:/docker/x\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n"}, 1),
    ):
        write_files(tmp_path, {name: text.encode() for name, text in files.items()})
        assert spare_cores(tmp_path) == cores


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_output_and_folder_names_are_those_of_a_serial_run(tmp_path, form):
    # The first is the slowest, and the last is named as the second's folder will be.
    for place, steps in {"a/run/same": 40, "b/run/same": 2, "c/run/same": 3, "d/run/same-2": 4}.items():
        write_files(tmp_path / "in" / place, capture(steps))
    with next((tmp_path / "in/c").rglob("*op_range*")).open("ab") as damaged:
        damaged.write(b"torn")
    runs = []
    for jobs in (1, 4):
        done = stepwatch("analyze", tmp_path / "in", "--output", tmp_path / "out", "--jobs", jobs, *form, status=1)
        files = {each.folder.name: each.contents() for each in Results.under(tmp_path / "out")}
        runs.append((done.stdout, done.stderr, files))
        shutil.rmtree(tmp_path / "out")
    assert runs[0] == runs[1]
    assert sorted(files) == ["same", "same-2", "same-2-2", "same-3"]


@pytest.mark.parametrize("ending", ["interrupt", "pipe", "kill"])
def test_no_worker_outlives_the_command(tmp_path, ending):
    files = capture(30)
    for number in range(30):  # more output than a pipe holds, so the command cannot end by itself
        write_files(tmp_path / f"in/run/{number}", files)
    command = [STEPWATCH, "analyze", tmp_path / "in", "--json", "--jobs", "2", "--output", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, process_group=0) as process:
        process.stdout.readline()
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        assert len(workers) == 2
        {
            "interrupt": lambda: os.killpg(process.pid, signal.SIGINT),
            "pipe": process.stdout.close,
            "kill": process.kill,
        }[ending]()
        assert b"Traceback" not in process.communicate()[1]
    until(lambda: not any(map(is_running, workers)))
    assert process.returncode and not list(tmp_path.glob("out/*/.writing*"))


STUBBORN_WORK = """
import os, signal, sys, time
from stepwatch.daemon.system import process_pool

def wait_for_the_kill():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

class Finalized:
    __del__ = lambda _: wait_for_the_kill()

def in_a_finalizer(_):
    Finalized()
    while True:
        pass

def catching_everything(_):
    try:
        wait_for_the_kill()
    except BaseException:
        time.sleep(600)

def with_a_failing_clean_up(_):
    try:
        wait_for_the_kill()
    finally:
        raise OSError

process_pool.STOP_SECONDS = int(sys.argv[2])
with process_pool.map_in_order(globals()[sys.argv[1]], range(2), 2) as results:
    list(results)
"""


@pytest.mark.parametrize(
    ("work", "alarm_seconds"), [("in_a_finalizer", 600), ("with_a_failing_clean_up", 600), ("catching_everything", 1)]
)
def test_a_worker_ends_with_its_parent_wherever_the_signal_finds_it(work, alarm_seconds):
    command = [sys.executable, "-c", STUBBORN_WORK, work, str(alarm_seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        workers = [int(process.stdout.readline()) for _ in range(2)]
        process.kill()
        try:
            until(lambda: not any(map(is_running, workers)))
        finally:
            for worker in filter(is_running, workers):
                os.kill(worker, signal.SIGKILL)
        assert process.stderr.read() == b""


def test_items_of_one_group_never_run_at_the_same_time(tmp_path):
    def work(item):
        (busy := tmp_path / item[0]).mkdir()
        time.sleep(0.02)
        busy.rmdir()
        yield item

    items = ["a1", "a2", "b1", "a3", "c1", "b2", "a4"]
    with stream_in_order(work, items, 4, group=lambda item: item[0]) as streams:
        assert [part for stream in streams for part in stream] == items
