"""The daemon's own files on a full disk, or deleted under it, and who gets to see the token."""

import os
import pty
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from stepwatch.daemon.system.sqlite import Database, Format
from support.commands import STEPWATCH, Daemon, stepwatch, until
from support.files import write_job
from support.live_jobs import ONE_RANK
from support.small_disk import on_small_disk, seen_by

FORMAT = Format(1, "CREATE TABLE numbers (n);", "nothing is lost")


def add(database, number):
    with database as connection:
        connection.execute("INSERT INTO numbers VALUES (?)", (number,))


def numbers_in(database):
    return [number for (number,) in database.execute("SELECT n FROM numbers")]


def test_a_deleted_database_is_written_anew_and_outlasts_a_kill(tmp_path):
    (state := tmp_path / "state").mkdir()
    with closing(Database(state / "db", FORMAT)) as database:
        add(database, 1)
        shutil.rmtree(state)
        add(database, 2)
        shutil.copytree(state, tmp_path / "killed")
    assert (state / "db").stat().st_mode & 0o777 == 0o600
    with closing(Database(tmp_path / "killed/db", FORMAT)) as database:
        assert numbers_in(database) == [1, 2]


def test_a_database_that_someone_put_in_its_place_is_left_alone(tmp_path):
    with closing(Database(tmp_path / "db", FORMAT)) as database:
        (tmp_path / "other").write_text("theirs")
        (tmp_path / "other").rename(tmp_path / "db")
        with pytest.raises(sqlite3.Error, match="replaced"):
            add(database, 1)
    assert (tmp_path / "db").read_text() == "theirs"


FULL_DISK = """
import os, sqlite3, sys
from pathlib import Path
from stepwatch.daemon.system.sqlite import Database, Format

def add(number):
    with database as connection:
        connection.execute("INSERT INTO numbers VALUES (?)", (number,))

def migrate(connection):
    with connection:
        connection.execute("UPDATE numbers SET n = 10 * n")
        connection.execute("CREATE TABLE more AS SELECT zeroblob(100000)")

disk, before, lacks = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
arguments = disk / "db", Format(1, "CREATE TABLE numbers (n);", "")
if before != "absent" and not (child := os.fork()):
    database = Database(*arguments)
    add(1)
    if before == "closed":
        database.close()
    os._exit(0)
elif before != "absent":
    os.waitpid(child, 0)
try:
    for number in range(1000):
        (disk / f"filler{number}").write_bytes(bytes(1 << 20) if lacks == "bytes" else b"")
except OSError:
    database = Database(*arguments, migrate if sys.argv[4] == "True" else lambda _: None)
try:
    add(2)
except sqlite3.Error:
    print("refused")
for filler in disk.glob("filler*"):
    filler.unlink()
add(3)
database.close()
print(*(number for (number,) in Database(*arguments).execute("SELECT n FROM numbers")))
"""


@pytest.mark.parametrize(
    ("before", "lacks", "migrates", "printed"),
    [
        ("absent", "bytes", False, "refused\n3\n"),
        ("closed", "bytes", False, "refused\n1 3\n"),
        ("killed", "bytes", False, "refused\n1 3\n"),
        ("closed", "bytes", True, "refused\n10 3\n"),
        ("killed", "bytes", True, "refused\n10 3\n"),
        ("absent", "inodes", False, "refused\n3\n"),
        ("closed", "inodes", False, "refused\n1 3\n"),
    ],
)
def test_a_database_opens_on_a_full_disk_and_keeps_what_it_had(before, lacks, migrates, printed, tmp_path):
    command = [*on_small_disk(tmp_path, 2, files=50), sys.executable, "-c", FULL_DISK, tmp_path, before, lacks]
    done = subprocess.run([*command, str(migrates)], capture_output=True, text=True, timeout=300)
    assert done.stdout == printed, done.stderr


@pytest.mark.parametrize("filling", ["cat /dev/zero > filler", "for n in $(seq 99); do : | tee filler$n; done"])
def test_the_daemon_starts_on_a_full_disk_and_saves_once_there_is_space(filling, tmp_path):
    through = on_small_disk(tmp_path / "state", 4, files=50, then=filling)
    with Daemon(tmp_path, through=through) as daemon:
        truth = write_job(daemon.root / "job", ONE_RANK)
        daemon.wait_for("steps_total", len(truth))
        assert daemon.total("state_unsaved") == 1
        state = seen_by(daemon, daemon.state)
        for filler in state.glob("filler*"):
            filler.unlink()
        until(lambda: daemon.total("state_unsaved") == 0 and (state / "url").exists())
        assert daemon.get(f"/api/v1/runs?token={(state / 'token').read_text()}")[0] == 200


def test_a_deleted_state_folder_comes_back_with_a_new_token(tmp_path):
    with Daemon(tmp_path) as daemon:
        truth = write_job(daemon.root / "job", ONE_RANK)
        daemon.wait_until_closed(1)
        old_token = (daemon.state / "token").read_text()
        daemon.state.rename(tmp_path / "gone")
        shutil.rmtree(tmp_path / "gone")
        until(lambda: (daemon.state / "url").exists() and (daemon.state / "state.db").exists())
        assert daemon.get(f"/api/v1/runs?token={old_token}")[0] == 401
        assert "job" in stepwatch("status", "--state", daemon.state).stdout
        assert daemon.state.stat().st_mode & 0o777 == 0o700
    shutil.rmtree(daemon.root)
    with Daemon(tmp_path) as daemon:
        assert daemon.total("steps_total") == len(truth)


def test_a_redirected_log_names_the_tokens_file_and_not_the_token(tmp_path):
    with Daemon(tmp_path) as daemon:
        assert (daemon.state / "token").read_text() not in daemon.log
        assert f"needs the token in {daemon.state / 'token'}" in daemon.log


def test_a_terminal_gets_the_link_with_the_token(tmp_path):
    (tmp_path / "in").mkdir()
    ours, theirs = pty.openpty()
    command = [STEPWATCH, "run", tmp_path / "in", "--listen", "127.0.0.1:0", "--state", tmp_path / "state"]
    with subprocess.Popen(command, stderr=theirs) as process, open(ours) as terminal:
        os.close(theirs)
        try:
            line = next(line for line in terminal if "status page" in line)
        finally:
            process.terminate()
            process.wait()
    assert line.endswith(f"/?token={(tmp_path / 'state/token').read_text()}\n")
