"""Captures on disk, and additions to real ones."""

import json
import shutil
import struct

from stepwatch.stream.simulator import Write, simulate


def copy(source, target):
    """A writable copy."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for path in (target, *target.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return target


def append(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def write_files(folder, files):
    for name, data in files.items():
        append(folder / name, data)
    return folder


def write_job(root, job):
    """Writes every rank's files. Returns the true steps."""
    steps = []
    for item in simulate(job):
        if isinstance(item, Write):
            append(root / item.path, item.data)
        else:
            steps.append(item)
    return steps


def anchor(mhz, ticks, unix_ns):
    """The files by which CANN says that its counter read `ticks` at that time."""
    start = {"collectionTimeBegin": str(unix_ns // 1000), "clockMonotonicRaw": "1000000"}
    log = f"[Host]\nclock_monotonic_raw: {1_000_000 + unix_ns % 1000}\ncntvct: {ticks}\ncntvct_diff: 0\n"
    return {
        "PROF_000001_1_A/host/info.json": json.dumps({"CPU": [{"Frequency": str(mhz)}]}).encode(),
        "PROF_000001_1_A/host/start_info": json.dumps(start).encode(),
        "PROF_000001_1_A/host/host_start.log": log.encode(),
    }


def torch_range(name, start, end, thread=1):
    """One record of torch.op_range."""
    body = struct.pack("<3q4QB?", start, end, -1, 1, thread, thread, 0, 0, False)
    body += struct.pack("<HI", 2, len(name.encode())) + name.encode()
    return struct.pack("<HI", 1, len(body)) + body
