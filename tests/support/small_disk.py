"""A daemon with mounts and limits of its own, which change nothing on the host."""

import shlex
import subprocess
from pathlib import Path

import pytest


def in_namespace(setup):
    """A command prefix, for `Daemon(through=...)`, that runs the shell command `setup` first."""
    prefix = ["unshare", "-Urm", "sh", "-c", f'{setup} && exec "$@"', "-"]
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed here")
    return prefix


def on_small_disk(folder, megabytes, files=100_000, then="true"):
    """Mounts a small file system on the folder, and runs the shell command `then` in it."""
    folder.mkdir(parents=True, exist_ok=True)
    place = shlex.quote(str(folder))
    mount = f"mount -t tmpfs -o size={megabytes}m,nr_inodes={files} none {place}"
    return in_namespace(f"{mount} && (cd {place}; {then}; true)")


def seen_by(daemon, path):
    """The path in the daemon's own mounts."""
    return Path(f"/proc/{daemon.process.pid}/root{path}")
