"""`stepwatch status`."""

import os
import pty
import subprocess

from stepwatch.stream.simulator import Job
from support.commands import STEPWATCH, Daemon, stepwatch
from support.files import write_job


def test_only_a_terminal_gets_the_token_and_unjudged_steps_have_no_spike_count(tmp_path):
    write_job(tmp_path / "in/run", Job(stages=1, replicas=1))
    with Daemon(tmp_path) as daemon:
        daemon.wait_until_closed(1)
        token = (daemon.state / "token").read_text().strip()
        piped = stepwatch("status", "--state", daemon.state, env=os.environ | {"FORCE_COLOR": "1"}).stdout
        plain = stepwatch("status", "--state", daemon.state).stdout
        ours, theirs = pty.openpty()
        with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
            subprocess.run([STEPWATCH, "status", "--state", daemon.state], stdout=terminal, check=True)
            shown = screen.readline().decode()
    assert f"{daemon.url}/?token={token}" in shown
    assert daemon.url in piped
    assert token not in piped
    (row,) = (line for line in plain.splitlines() if line.startswith("node0"))
    assert row.split()[-1] == "-"
