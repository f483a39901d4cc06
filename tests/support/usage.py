"""What a running process has cost so far."""

import os
import re
from pathlib import Path


def cpu_seconds(pid, main_thread=False):
    path = Path(f"/proc/{pid}/task/{pid}/stat" if main_thread else f"/proc/{pid}/stat")
    user, system = path.read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def resident_mb(pid, peak=False):
    return int(re.search(rf"Vm{'HWM' if peak else 'RSS'}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def inotify_watches(pid):
    """Those of a process that is opening no files."""
    paths = [path for path in Path(f"/proc/{pid}/fdinfo").iterdir() if path.exists()]
    return sum(path.read_text().count("inotify wd:") for path in paths)
