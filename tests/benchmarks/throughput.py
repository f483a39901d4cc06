"""Time and memory on whole captures, through each interface. Usage: python tests/benchmarks/throughput.py FOLDER

FOLDER comes from inputs.py. Each figure is the median of RUNS runs of a whole process, start-up included, except that
the Python interface is timed from within. With STEPWATCH_MSPROF set, the vendors' analysers run on some, once.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent))

from stepwatch.daemon.analysis import Analysis, find_captures
from stepwatch.daemon.config import Config
from support.commands import STEPWATCH, Daemon, until

RUNS = 3
MHZ = 2445.41
VENDOR_INPUTS = "qwen-x1", "qwen-x50", "mindspore-cpu"


def process(*command):
    """Seconds, and the peak resident MB. GNU time is between, because a child starts with its parent's peak."""
    began = time.perf_counter()
    done = subprocess.run(["time", "-f", "%M", *map(str, command)], capture_output=True, text=True, check=True)
    return time.perf_counter() - began, int(done.stderr.split()[-1]) / 1024


def python_interface(capture, scratch):
    began = time.perf_counter()
    (source,) = find_captures(capture)
    analysis = Analysis(source, Config(counter_mhz=MHZ))
    steps = sum(step.step is not None for step in analysis)
    assert steps == analysis.manifest.counts["steps"]
    return time.perf_counter() - began, analysis.manifest


def steps_only(capture, scratch):
    return process(STEPWATCH, "analyze", capture, "--json", "--counter-mhz", MHZ)


def with_files(capture, scratch):
    return process(STEPWATCH, "analyze", capture, "--json", "--counter-mhz", MHZ, "--output", scratch)


def daemon(capture, scratch):
    began = time.perf_counter()
    with Daemon(scratch, capture, "--counter-mhz", MHZ) as running:
        until(lambda: "finalized" in running.log)
        status = Path(f"/proc/{running.process.pid}/status").read_text()
        return time.perf_counter() - began, int(status.partition("VmHWM:")[2].split()[0]) / 1024


def vendor(capture, scratch):
    if op_range := next(capture.rglob("mindspore.op_range"), None):
        script = Path(os.environ["STEPWATCH_CAPTURES"]).parent / "tools/reference_mindspore.py"
        return process(
            os.environ["STEPWATCH_MINDSPORE"], script, "decode", op_range, "--stage", "trace", "--dump", scratch
        )
    prof = shutil.copytree(next(path.parent for path in capture.rglob("host")), scratch / "PROF_1")
    runs = [process(os.environ["STEPWATCH_MSPROF"], "export", kind, "-dir", prof) for kind in ("timeline", "summary")]
    return sum(seconds for seconds, _ in runs), max(megabytes for _, megabytes in runs)


def repeated(measure, capture):
    for _ in range(1 if measure is vendor else RUNS):
        with tempfile.TemporaryDirectory() as scratch:
            yield measure(capture, Path(scratch))


def main(folder, names):
    for capture in [folder / name for name in names] or sorted(filter(Path.is_dir, folder.iterdir())):
        megabytes = sum(path.stat().st_size for path in capture.rglob("*") if path.is_file()) / 1e6
        times, manifests = zip(*repeated(python_interface, capture), strict=True)
        seconds, records, tasks = median(times), manifests[0].records.get("op_range", 0), manifests[0].counts["tasks"]
        print(f"{capture.name}: {megabytes:,.0f} MB, {records:,} op_range records, {tasks:,} tasks")
        print(
            f"  python_interface {seconds:7.2f} s  {records / seconds:,.0f} records/s, {tasks / seconds:,.0f} tasks/s, "
            f"{megabytes / seconds:,.0f} MB/s"
        )
        with_vendor = "STEPWATCH_MSPROF" in os.environ and capture.name in VENDOR_INPUTS
        for measure in (steps_only, with_files, daemon, *[vendor] * with_vendor):
            seconds, resident = map(median, zip(*repeated(measure, capture), strict=True))
            print(
                f"  {measure.__name__:16} {seconds:7.2f} s  {resident:,.0f} MB  {megabytes / seconds:,.0f} MB/s",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
