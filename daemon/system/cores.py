"""How many worker processes this host can spare. It may be training, with far more cores than free memory."""

import os
import re
from collections.abc import Iterator
from math import ceil
from pathlib import Path

WORKER_BYTES = 200 << 20  # about what reading and writing a large capture takes
MEMORY_SHARE = 0.25  # of what is free


def spare_cores(system: Path = Path("/")) -> int:
    """The cores that we may run on, as far as the control group's quota and the free memory go."""
    limits = [len(os.sched_getaffinity(0))]
    free = [kb << 10 for kb in _numbers(system / "proc/meminfo", r"MemAvailable: *(\d+)")]
    for group in _control_groups(system):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us") + _numbers(
            group / "cpu.cfs_period_us"
        ):
            case [quota, period] if quota > 0:
                limits.append(ceil(quota / period))
        # The page cache counts as used, but makes way.
        used = sum(_numbers(group / "memory.stat", r"(?m)^(?:anon|shmem|total_rss|total_shmem) (\d+)"))
        free += (most - used for most in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"))
    return max(1, min(limits + [int(each * MEMORY_SHARE / WORKER_BYTES) for each in free]))


def _control_groups(system: Path) -> Iterator[Path]:
    """Ours and those above it, of either version. A container sees its own as the topmost."""
    for controllers, name in re.findall(r"(?m)^\d+:([^:]*):/(.*)", _text(system / "proc/self/cgroup")):
        yield from (system / "sys/fs/cgroup" / controllers / each for each in (Path(name), *Path(name).parents))


def _numbers(path: Path, pattern: str = r"-?\d+") -> list[int]:
    return list(map(int, re.findall(pattern, _text(path))))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
