"""The daemon as the unit runs it: an unprivileged user who can read every file, in trees that others own."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from stepwatch.stream.simulator import Job
from support.commands import STEPWATCH, Daemon, stepwatch, until
from support.files import write_job
from support.prometheus import installed

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="changing users takes root")

SERVICE, TRAINER, VICTIM = 61_001, 61_002, 61_003  # ids that need no account
ONE_RANK = Job(stages=1, replicas=1)
SECRET = "a-secret-of-another-user"
DOCUMENT = "profiler_metadata.json"  # which is copied to the final files as it is


def only(capability):
    return [f"--{which}=-all{capability}" for which in ("inh-caps", "ambient-caps", "bounding-set")]


def as_the_service():
    user = f"--reuid={SERVICE}", f"--regid={SERVICE}", "--clear-groups", "--no-new-privs"
    return [installed("setpriv"), *user, *only(",+dac_read_search")]


def give(folder, user):
    for path in (folder, *folder.rglob("*")):
        os.chown(path, user, user)
        path.chmod(0o700 if path.is_dir() else 0o600)
    return folder


@pytest.fixture
def capture(tmp_path):
    write_job(tmp_path / "in/run", ONE_RANK)
    give(tmp_path / "in", TRAINER)
    for name in ("state", "out"):
        (tmp_path / name).mkdir()
        give(tmp_path / name, SERVICE)
    return next((tmp_path / "in/run").iterdir())


@pytest.fixture
def private(tmp_path, capture):
    """Another user's copy of the capture, outside the watched folder, with a secret in it."""
    folder = shutil.copytree(capture, tmp_path / "private")
    (folder / DOCUMENT).write_text(f'{{"note": "{SECRET}"}}')
    return give(folder, VICTIM)


def finished_by_the_service(folder):
    """The final files, and every byte that the daemon gave out or kept."""
    with Daemon(folder, config="quiet_seconds = 1", through=as_the_service()) as daemon:
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        assert f"Uid:\t{SERVICE}\t{SERVICE}" in status
        assert "CapEff:\t0000000000000004" in status
        until(lambda: "finalized" in daemon.log)
        (results,) = daemon.wait_until_closed(0)
        runs = daemon.get("/api/v1/runs", Authorization=f"Bearer {(daemon.state / 'token').read_text()}")
        assert (runs[0], daemon.get("/healthz")[0]) == (200, 200)
        said = runs[1] + daemon.get("/metrics")[1]
    kept = (path.read_bytes() for own in (daemon.output, daemon.state) for path in own.rglob("*") if path.is_file())
    return results, (said + daemon.log).encode() + b"".join(kept)


def test_another_users_private_capture_is_read_and_stays_private(capture, tmp_path):
    (capture / DOCUMENT).write_text(f'{{"note": "{SECRET}"}}')
    results, everything = finished_by_the_service(tmp_path)
    assert (results.manifest["complete"], results.manifest["counts"]["steps"]) == (True, 4)
    assert SECRET.encode() in everything, "the tests of links would not see a leak"
    for path in (results.folder, *results.folder.rglob("*")):
        status = path.stat()
        assert (status.st_uid, stat.S_IMODE(status.st_mode)) == (SERVICE, 0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_to_a_file_leaks_nothing(link, capture, private, tmp_path):
    (capture / DOCUMENT).unlink(missing_ok=True)
    link(private / DOCUMENT, capture / DOCUMENT)
    results, everything = finished_by_the_service(tmp_path)
    assert SECRET.encode() not in everything
    assert results.manifest["counts"]["steps"] == 4


def test_a_link_to_a_folder_leaks_nothing(capture, private, tmp_path):
    shutil.rmtree(capture / "FRAMEWORK")
    (capture / "FRAMEWORK").symlink_to(private / "FRAMEWORK")
    (capture.parent / "other_ascend_ms").symlink_to(private)
    results, everything = finished_by_the_service(tmp_path)
    assert SECRET.encode() not in everything
    assert results.manifest["counts"]["host_ops"] == 0 < results.manifest["counts"]["kernels"]


def test_a_fifo_hangs_nothing(capture, tmp_path):
    for path in (capture / DOCUMENT, next(capture.glob("FRAMEWORK/*op_range"))):
        path.unlink(missing_ok=True)
        os.mkfifo(path)
    results, _ = finished_by_the_service(tmp_path)
    assert results.manifest["counts"]["host_ops"] == 0 < results.manifest["counts"]["kernels"]


def check(folder, through, *options, status):
    places = "--state", folder / "state", "--listen", "127.0.0.1:0", *options
    return stepwatch(*through[1:], STEPWATCH, "check", folder / "in", *places, program=through[0], status=status).stdout


def test_check_believes_the_capability(capture, private, tmp_path):
    assert "has device data, and steps: 4" in check(tmp_path, as_the_service(), status=0)
    (capture / DOCUMENT).unlink(missing_ok=True)
    os.link(private / DOCUMENT, capture / DOCUMENT)
    said = check(tmp_path, as_the_service(), "--output", tmp_path / "in", status=1)
    assert f"output: {tmp_path}/in cannot be written" in said
    assert "hard link to another user's file" in said


def test_check_names_what_cannot_be_read_without_it(capture, tmp_path):
    # Root with no capability is a user like any other, who can still reach this Python.
    powerless = [installed("setpriv"), *only("")]
    give(tmp_path / "state", 0)
    assert f"cannot read {tmp_path}/in: Permission denied\n  fix: run as" in check(tmp_path, powerless, status=1)
    give(tmp_path / "in", 0)
    os.chown(file := next(capture.glob("FRAMEWORK/*op_range")), TRAINER, TRAINER)
    assert f"cannot read {file}: Permission denied" in check(tmp_path, powerless, status=1)
