"""The floor, the quota and retention."""

import os
import shutil
from dataclasses import replace

from stepwatch.daemon.system.disk import bytes_under
from support.commands import Daemon, Results, until
from support.files import write_job
from support.live_jobs import ONE_RANK


def window(daemon, number):
    return write_job(daemon.root / "job", replace(ONE_RANK, start_ns=ONE_RANK.start_ns + number * 10**12))


def size_of_one(tmp_path):
    write_job(tmp_path / "sample/job", ONE_RANK)
    return bytes_under(Results.of(tmp_path / "sample", tmp_path / "sample-out").folder) / 1e6


def test_below_the_floor_files_wait_and_metrics_go_on(tmp_path):
    with Daemon(tmp_path, config="min_free_mb = 1e9") as daemon:
        truth = window(daemon, 0) + window(daemon, 1)
        assert daemon.wait_until_closed(2, "held") == []
        assert daemon.total("steps_total") == len(truth)
    with Daemon(tmp_path) as daemon:
        assert len(daemon.wait_until_closed(2)) == 2
        assert daemon.total("steps_total") == len(truth)


def test_past_the_quota_nothing_is_deleted_and_files_wait_until_there_is_room(tmp_path):
    with Daemon(tmp_path, config=f"quota_mb = {size_of_one(tmp_path) * 1.5}") as daemon:
        window(daemon, 0)
        (first,) = daemon.wait_until_closed(1)
        window(daemon, 1)
        assert [each.folder for each in daemon.wait_until_closed(1, "held")] == [first.folder]
        assert "quota_mb" in daemon.log
        shutil.rmtree(first.folder)
        (second,) = daemon.wait_until_closed(2)
        assert second.folder != first.folder
        assert daemon.total("steps_total") == 8


def test_retention_deletes_only_our_own_oldest_files(tmp_path):
    (theirs := tmp_path / "out/job/notes").mkdir(parents=True)
    (theirs / "manifest.json").write_text("{}")
    os.utime(theirs / "manifest.json", (0, 0))
    with Daemon(tmp_path, config=f"keep_days = 30\nkeep_mb = {size_of_one(tmp_path) * 2.5}") as daemon:
        names = []
        for number in range(3):
            names.append(window(daemon, number)[0].capture)
            daemon.wait_until_closed(number + 1)
        until(lambda: set(os.listdir(theirs.parent)) == {"notes", *names[1:]})
        os.utime(theirs.parent / names[2] / "manifest.json", (0, 0))
        until(lambda: set(os.listdir(theirs.parent)) == {"notes", names[1]})
        assert len(list(daemon.root.glob("job/*"))) == daemon.total("captures", state="finished") == 3
