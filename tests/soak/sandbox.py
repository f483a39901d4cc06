"""Real full disks and real permission errors for a soak test, whoever runs it."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

_INSIDE = "STEPWATCH_SOAK_SANDBOX"
# The process may mount file systems that only it can see. It is root there, but without the right to read everything.
_COMMAND = "unshare", "-Urm", "setpriv", "--inh-caps=-all", "--bounding-set=-dac_override,-dac_read_search"


def enter():
    """Starts this script again in a sandbox. Returns whether it runs in one: not every machine allows it."""
    if _INSIDE not in os.environ:
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([*_COMMAND, "true"], check=True)
            os.execvpe(_COMMAND[0], [*_COMMAND, sys.executable, *sys.argv], os.environ | {_INSIDE: "1"})
    return _INSIDE in os.environ


@contextmanager
def small_disk(folder, megabytes):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "none", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(ballast, bytes_left):
    """Makes a file so large that only so much stays free on its disk."""
    status = os.statvfs(ballast.parent)
    with ballast.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, status.f_bavail * status.f_frsize - bytes_left)
